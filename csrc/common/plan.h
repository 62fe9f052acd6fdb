// The contract between bindings.cpp and a backend.
#pragma once

#include <cuda_runtime.h>
#ifdef __ILUVATAR__
#undef __noinline__  // old CUDA headers define it, which breaks GCC 12's <memory>
#endif

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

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

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed too
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "reading a device attribute");
  return value;
}

}  // namespace gemm_dispatch
