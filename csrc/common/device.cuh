// Device-side helpers that every toolchain has: no PTX, no warp size.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/row_tiles.h"

namespace gemm_dispatch {

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(__half value) { return __half2float(value); }
__device__ __forceinline__ float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }

template <class T>
__device__ __forceinline__ T round_to(float value);
template <>
__device__ __forceinline__ float round_to(float value) {
  return value;
}
template <>
__device__ __forceinline__ __half round_to(float value) {
  return __float2half_rn(value);
}
template <>
__device__ __forceinline__ __nv_bfloat16 round_to(float value) {
  return __float2bfloat16_rn(value);
}

// The team that builds a RowTiles: the first threads of a block, with all of it waiting.
struct BlockTeam {
  template <class Step>
  __device__ __forceinline__ void operator()(Step step) const {
    if (threadIdx.x < RowTiles<1>::kThreads) step(int(threadIdx.x));
    __syncthreads();
  }
};

template <int kTileRows>
__device__ __forceinline__ void build_with_block(RowTiles<kTileRows>& tiles, const Groups& groups) {
  tiles.build(groups, BlockTeam{});
}

}  // namespace gemm_dispatch
