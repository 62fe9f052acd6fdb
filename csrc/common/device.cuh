// Device-side helpers that every toolchain has: no PTX, no warp size.
#pragma once

#include <cuda_fp16.h>

#include "common/row_tiles.h"
#ifdef __ILUVATAR__
#include "common/soft_bfloat16.h"
#else
#include <cuda_bf16.h>
#endif

namespace gemm_dispatch {

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(__half value) { return __half2float(value); }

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

#ifdef __ILUVATAR__
using BFloat16 = SoftBFloat16;
__device__ __forceinline__ float to_float(BFloat16 value) { return value.widened(); }
template <>
__device__ __forceinline__ BFloat16 round_to(float value) {
  return BFloat16::nearest(value);
}
#else
using BFloat16 = __nv_bfloat16;
__device__ __forceinline__ float to_float(BFloat16 value) { return __bfloat162float(value); }
template <>
__device__ __forceinline__ BFloat16 round_to(float value) {
  return __float2bfloat16_rn(value);
}
#endif

// An element of an array whose float type is known only at run time.
__device__ __forceinline__ float load_as_float(const void* array, DType dtype, int64_t at) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(array)[at];
  return dtype == DType::kFloat16 ? to_float(static_cast<const __half*>(array)[at])
                                  : to_float(static_cast<const BFloat16*>(array)[at]);
}

// Builds a RowTiles with a one-dimensional block of any size.
struct PortableScan {
  template <class Value, class Combine>
  __device__ void operator()(int* totals, Value value, Combine combine) const {
    constexpr int kSegment = 16;
    const auto for_each = [](int count, auto step) {
      for (int i = threadIdx.x; i < count; i += blockDim.x) step(i);
      __syncthreads();
    };
    const auto scan = [&](int first, int count, int stride) {
      for (int i = first + stride; i < first + count * stride; i += stride) {
        totals[i] = combine(totals[i - stride], totals[i]);
      }
    };
    // Along each segment, then across the segments' ends, then back into the segments.
    for_each(kRowTileChunks, [&](int i) { totals[i] = value(i); });
    for_each(kRowTileChunks / kSegment, [&](int i) { scan(i * kSegment, kSegment, 1); });
    for_each(1, [&](int) { scan(kSegment - 1, kRowTileChunks / kSegment, kSegment); });
    for_each(kRowTileChunks, [&](int i) {
      if (i >= kSegment && i % kSegment != kSegment - 1) {
        totals[i] = combine(totals[i - i % kSegment - 1], totals[i]);
      }
    });
  }
};

}  // namespace gemm_dispatch
