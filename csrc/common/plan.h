// The contract between bindings.cpp and a backend.
#pragma once

#include "common/errors.h"

// After the CUDA headers: see errors.h.
#include <cstddef>
#include <memory>

#include "common/gemm.h"

namespace gemm_dispatch {

// One kernel bound to one shape. Threads and streams share a plan, so a launch never changes it.
// The shape's device is current both when the plan is made and when it is launched, and either
// may happen while the stream is being captured.
class Plan {
 public:
  virtual ~Plan() = default;
  virtual size_t scratch_bytes() const { return 0; }
  virtual void launch(const GemmOperands& operands, cudaStream_t stream) const = 0;
};

}  // namespace gemm_dispatch
