// Rounds activations to 8 bits. Every kernel that quantises shares these, and so gives the same
// bits.
#pragma once

#include <cuda_fp8.h>

#include "common/codes.h"
#include "common/device.cuh"
#include "quant/formats.h"

namespace gemm_dispatch::quant {

// Two bytes, the first one low.
template <Format kFormat>
__device__ __forceinline__ uint32_t encode(float first, float second) {
  if constexpr (kFormat == Format::kInt8) {  // the scale keeps them within 127, and a NaN gives 0
    return __byte_perm(__float2int_rn(first), __float2int_rn(second), 0x40);
  } else {
#if __CUDA_ARCH__ >= 890
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
#else  // where the toolkit's goes through double precision
    return encode_e4m3(first) | encode_e4m3(second) << 8;
#endif
  }
}

// One half of a word of T, which has 16 bits.
template <class T>
__device__ __forceinline__ float half_of(uint32_t word, int half) {
  if constexpr (std::is_same_v<T, __half>) return to_float(__ushort_as_half(word >> half * 16));
  return float_with_bits(half ? word & 0xffff0000 : word << 16);
}

// Two running maxima of 16-bit floats' magnitudes. As integers, a NaN is above everything.
template <int kPairs>
__device__ __forceinline__ uint32_t with_magnitudes(uint32_t largest,
                                                    const uint32_t (&pairs)[kPairs]) {
  GD_UNROLL
  for (const uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
  return largest;
}

__device__ __forceinline__ uint32_t larger_half(uint32_t pair) {
  return max(pair & 0xffff, pair >> 16);
}

// A lane's share of one fp8 block of T, which `kLanes` neighbouring lanes hold between them.
template <class T, int kLanes>
struct Fp8Share {
  static constexpr int kWords = kFp8Block / kLanes / 4;

  uint32_t words[kWords];

  // For all of a warp's lanes.
  __device__ __forceinline__ static float block_scale(const uint32_t (&pairs)[2 * kWords],
                                                      bool is_power) {
    uint32_t largest = with_magnitudes(0, pairs);
    GD_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      largest = __vmaxu2(largest, __shfl_xor_sync(~0u, largest, distance));
    }
    return activation_scale(Format::kFp8Block, half_of<T>(larger_half(largest), 0), is_power);
  }

  __device__ __forceinline__ Fp8Share(const uint32_t (&pairs)[2 * kWords], float scale) {
    const float factor = __frcp_rn(scale);
    const auto two = [&](uint32_t pair) {
      return encode<Format::kFp8Block>(half_of<T>(pair, 0) * factor, half_of<T>(pair, 1) * factor);
    };
    GD_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = two(pairs[2 * i]) | two(pairs[2 * i + 1]) << 16;
  }
};

}  // namespace gemm_dispatch::quant
