// What the small kernels around the GEMMs are planned as.
#pragma once

#include <functional>

#include "common/plan.h"

namespace gemm_dispatch {

// Launches on its arrays. It is made, shared and run on the same terms as a Plan.
template <class... Arrays>
struct Step : std::function<void(cudaStream_t, Arrays...)> {
  using std::function<void(cudaStream_t, Arrays...)>::function;
};

// How a [tokens, cols] array of the caller's lies in memory. Strides are in elements.
struct TokenLayout {
  int64_t row, col;
  bool is_aligned;  // whether 16 bytes divide its address and its outer stride
};

// With `counts`, rows lie in buffers of `capacity`, and a step skips those past a buffer's count.
struct Mask {
  const int* counts;
  Divisor capacity;

  GD_HOST_DEVICE bool skips(int row) const {
    if (!counts) return false;
    const int buffer = row / capacity;
    return row - buffer * capacity >= counts[buffer];
  }
};

}  // namespace gemm_dispatch
