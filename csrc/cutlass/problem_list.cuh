// The arrays from which CUTLASS reads each group's size, addresses and strides.
#pragma once

#include <cutlass/gemm_coord.h>

#include <climits>

#include "common/launch.cuh"
#include "common/row_tiles.h"

namespace gemm_dispatch::cutlass_grouped {

// A tile this tall holds any group whole, so the n-th tile is the n-th group that has rows.
constexpr int kWholeGroup = INT_MAX;

inline bool w_is_k_major(const GemmShape& shape) { return shape.w.col == 1; }

// What finishes a problem's sums. Either array may be null.
struct Terms {
  const void* bias;
  int64_t bias_stride;
  const float* row_weights;
};

// One problem for each group that has rows, one of depth 0 for the tail, then empty ones.
struct ProblemList {
  static constexpr size_t kBytesPerProblem =
      4 * sizeof(void*) + 3 * sizeof(int64_t) + sizeof(Terms) + sizeof(cutlass::gemm::GemmCoord);

  struct Operand {
    const void** addresses;
    int64_t* strides;
  };

  int size;
  Operand x, w, out;
  const void** terms_addresses;
  Terms* terms;
  cutlass::gemm::GemmCoord* extents;

  static int size_for(const GemmShape& shape) {
    return int(Groups::of(shape, nullptr).max_tiles(kWholeGroup));
  }

  ProblemList(const GemmShape& shape, void* scratch) : size(size_for(shape)) {
    auto* next = static_cast<int64_t*>(scratch);
    for (Operand* operand : {&x, &w, &out}) {
      *operand = {reinterpret_cast<const void**>(next), next + size};
      next += 2 * int64_t(size);
    }
    terms_addresses = reinterpret_cast<const void**>(next);
    terms = reinterpret_cast<Terms*>(next + size);
    extents = reinterpret_cast<cutlass::gemm::GemmCoord*>(terms + size);
  }
};

// Writes a shape's ProblemList on the device, where the counts are.
class ProblemWriter {
 public:
  ProblemWriter();
  void operator()(const GemmShape& shape, const GemmOperands& operands, const ProblemList& list,
                  cudaStream_t stream) const;

 private:
  Launch launch_;
};

}  // namespace gemm_dispatch::cutlass_grouped
