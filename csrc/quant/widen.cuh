// Turns one word of a pack of nibbles into four pairs of 16-bit weights, in registers.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/device.cuh"
#include "quant/formats.h"

namespace gemm_dispatch::quant {

// Two of T, which is __half or __nv_bfloat16.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class T>
__device__ __forceinline__ Pair<T> pair_of(float value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half2_rn(value);
  } else {
    return __float2bfloat162_rn(value);
  }
}

// (bits & mask) | others. Written as two operations it takes two, since both have an immediate.
__device__ __forceinline__ uint32_t masked_into(uint32_t bits, uint32_t mask, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

// Pair j of a word, before its scale. Exact.
template <class T, Format kFormat>
__device__ __forceinline__ Pair<T> unpack(uint32_t word, int j) {
  constexpr bool kIsHalf = std::is_same_v<T, __half>;
  constexpr uint32_t kBoth = 0x10001;
  if constexpr (kFormat == Format::kInt4) {
    // In the mantissa of 1024, or of 128 in bf16, a nibble counts whole numbers.
    constexpr uint32_t kBase = kBoth * (kIsHalf ? 0x6400 : 0x4300);
    const uint32_t raised = masked_into(word >> 4 * j, 0xf * kBoth, kBase);
    return __hsub2(bit_cast<Pair<T>>(raised), bit_cast<Pair<T>>(kBase + 8 * kBoth));
  } else {
    // With its exponent at the foot of T's, an e2m1 is right but for T's bias, subnormals and all.
    uint32_t bits;
    if constexpr (kIsHalf) {
      const uint32_t on_top = word << (12 - 4 * j);
      bits = masked_into(on_top >> 3, 0x0e00 * kBoth, on_top & 0x8000 * kBoth);
    } else {  // one multiplication puts a copy under the sign and another under the exponent
      const int low = 4 * (j % 2);
      bits = (word >> 8 * (j / 2) & 0xf * kBoth << low) * (0x1040 >> low) & 0x81c0 * kBoth;
    }
    constexpr uint32_t kBias = kBoth * (kIsHalf ? 0x7400 : 0x7e80);  // 2^14, 2^126
    return __hmul2_rn(bit_cast<Pair<T>>(bits), bit_cast<Pair<T>>(kBias));
  }
}

template <class T, Format kFormat>
__device__ __forceinline__ uint32_t widen(uint32_t word, int j, Pair<T> scale) {
  return bit_cast<uint32_t>(__hmul2_rn(unpack<T, kFormat>(word, j), scale));
}

}  // namespace gemm_dispatch::quant
