#pragma once

#include "common/row_tiles.h"
#include "common/warp.cuh"

namespace gemm_dispatch {

// Builds a RowTiles with a block of at least kThreads threads, in 32-lane warps. No weight can be
// requested before it ends, so at one token its latency is the kernel's to lose.
// It lives in shared memory.
template <int kThreads = kRowTileChunks>
struct ShuffleScan {
  static constexpr int kWarps = kThreads / 32, kRounds = kRowTileChunks / kThreads;
  static_assert(kRounds * kThreads == kRowTileChunks);

  alignas(16) int warp_totals[kRounds * kWarps];

  template <class Value, class Combine>
  __device__ __forceinline__ void operator()(int* totals, Value value, Combine combine) {
    const int warp = warp_index(), lane = threadIdx.x % 32;

    int own[kRounds] = {};
    if (warp < kWarps) {
      GD_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        int& total = own[round];
        total = value(round * kThreads + int(threadIdx.x));
        GD_UNROLL
        for (int distance = 1; distance < 32; distance *= 2) {
          const int earlier = __shfl_up_sync(~0u, total, distance);
          total = combine(total, lane >= distance ? earlier : 0);
        }
        if (lane == 31) warp_totals[round * kWarps + warp] = total;
      }
    }
    __syncthreads();
    if (warp < kWarps) {
      GD_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        GD_UNROLL
        for (int i = 0; i < (round + 1) * kWarps - 1; ++i) {
          const int earlier = warp_totals[i];
          own[round] = combine(own[round], i < round * kWarps + warp ? earlier : 0);
        }
        totals[round * kThreads + threadIdx.x] = own[round];
      }
    }
    __syncthreads();
  }
};

}  // namespace gemm_dispatch
