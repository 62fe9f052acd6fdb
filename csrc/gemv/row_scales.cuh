// A scale that spans a whole row of x must be known before any of it is quantised. So a block of
// a decode step first reads its rows through, which also brings them into L1.
#pragma once

#include "gemv/instructions.cuh"
#include "quant/narrow.cuh"

namespace gemm_dispatch::gemv {

// It lies in shared memory. Every thread of the block calls `clear`, and later `find`.
template <class T, int kMostRows>
class RowScales {
 public:
  __device__ __forceinline__ void clear() {
    for (int row = threadIdx.x; row < kMostRows; row += blockDim.x) largest_[row] = 0;
    __syncthreads();
  }

  // The warps take pieces of rows in turn.
  __device__ __forceinline__ void find(const T* x, int64_t row_stride, int rows, int k) {
    const int warps = blockDim.x / 32, lane = threadIdx.x % 32;
    const int pieces = ceil_div(k, kLoads * kLoadDepth);
    int row = 0, piece = threadIdx.x / 32;
    GD_KEEP_LOOP
    for (;; piece += warps) {
      while (piece >= pieces) piece -= pieces, ++row;
      if (row >= rows) break;
      Vector vectors[kLoads];
      GD_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int at = (piece * kLoads + i) * kLoadDepth + lane * 8;
        vectors[i] = load(x + row * row_stride + at, at < k);
      }
      uint32_t largest = 0;
      GD_UNROLL
      for (const Vector& vector : vectors) largest = quant::with_magnitudes(largest, vector.word);
      largest = __reduce_max_sync(~0u, quant::larger_half(largest));
      if (lane == 0) atomicMax(&largest_[row], largest);
    }
    __syncthreads();
  }

  __device__ __forceinline__ float operator[](int row) const {
    return quant::activation_scale(Format::kFp8, quant::half_of<T>(largest_[row], 0), false);
  }

 private:
  static constexpr int kLoads = 4, kLoadDepth = 32 * 8;

  uint32_t largest_[kMostRows];
};

}  // namespace gemm_dispatch::gemv
