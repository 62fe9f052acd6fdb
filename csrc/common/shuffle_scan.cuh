#pragma once

#include "common/row_tiles.h"
#include "common/warp.cuh"

namespace gemm_dispatch {

// Builds a RowTiles with a block of at least kRowTileChunks threads, in 32-lane warps. No weight
// can be requested before it ends, so at one token its latency is the kernel's to lose.
// It lives in shared memory.
struct ShuffleScan {
  static constexpr int kWarps = kRowTileChunks / 32;

  alignas(16) int warp_totals[kWarps];

  template <class Value, class Combine>
  __device__ __forceinline__ void operator()(int* totals, Value value, Combine combine) {
    const int warp = warp_index(), lane = threadIdx.x % 32;

    int total = 0;
    if (warp < kWarps) {
      total = value(int(threadIdx.x));
      GD_UNROLL
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(~0u, total, distance);
        total = combine(total, lane >= distance ? earlier : 0);
      }
      if (lane == 31) warp_totals[warp] = total;
    }
    __syncthreads();
    if (warp < kWarps) {
      GD_UNROLL
      for (int i = 0; i < kWarps - 1; ++i) {
        const int earlier = warp_totals[i];
        total = combine(total, i < warp ? earlier : 0);
      }
      totals[threadIdx.x] = total;
    }
    __syncthreads();
  }
};

}  // namespace gemm_dispatch
