// Turns narrow weights into pairs of 16-bit ones, in registers.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/device.cuh"
#include "quant/formats.h"

namespace gemm_dispatch::quant {

constexpr uint32_t kBoth = 0x10001;  // times a half's bits, a pair's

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

template <class T>
__device__ __forceinline__ T e8m0_as(uint8_t code) {
  if constexpr (std::is_same_v<T, __half>) {
    return round_to<T>(decode_e8m0(code));
  } else {
    return bit_cast<T>(uint16_t(code << 7));
  }
}

// Hides a constant from ptxas. For a whole warp.
__device__ __forceinline__ uint32_t hidden(uint32_t constant) {
  return __shfl_xor_sync(~0u, constant + threadIdx.x, 1) - (threadIdx.x ^ 1);
}

// (bits & mask) | others. Written as two operations it takes two, since both have an immediate.
__device__ __forceinline__ uint32_t masked_into(uint32_t bits, uint32_t mask, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

// The bits of `set` where the mask has ones, and those of `clear` elsewhere.
__device__ __forceinline__ uint32_t chosen(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(set), "r"(mask), "r"(clear));
  return result;
}

// Bytes 2 * j and 2 * j + 1 of a word of e4m3, as two halves.
__device__ __forceinline__ uint32_t widen_fp8(uint32_t word, int j) {
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(word >> 16 * j)));
#else
  // With its exponent at the foot of a half's, an e4m3 is right but for the bias, subnormals and
  // all. Only its NaN carries out of that exponent when 1 is added, and that makes a half's NaN.
  const uint32_t on_top = __byte_perm(word, 0, j == 0 ? 0x1404 : 0x3424);
  halves = masked_into(on_top >> 1, 0x3f80 * kBoth, on_top & 0x8000 * kBoth);
  halves = masked_into(halves + 0x0080 * kBoth, 0x4000 * kBoth, halves);
  halves = bit_cast<uint32_t>(__hmul2_rn(bit_cast<__half2>(halves), pair_of<__half>(256)));
#endif
  return halves;
}

template <class T>
__device__ __forceinline__ Pair<T> product(uint32_t bits, Pair<T> factor) {
  return __hmul2_rn(bit_cast<Pair<T>>(bits), factor);
}

// With its exponent at the foot of T's, an e2m1 is right but for T's bias, subnormals and all.
template <class T>
constexpr float kE2m1Bias = std::is_same_v<T, __half> ? 0x1p14f : 0x1p126f;

template <class T>
__device__ __forceinline__ uint32_t unbiased_e2m1(uint32_t word, int j) {
  if constexpr (std::is_same_v<T, __half>) {
    const uint32_t on_top = word << (12 - 4 * j);
    return masked_into(on_top >> 3, 0x0e00 * kBoth, on_top & 0x8000 * kBoth);
  } else {  // two pairs share the step that parts their signs from their magnitudes
    const uint32_t both = j < 2 ? chosen(0x8800 * kBoth, word << 8, word << 2)
                                : chosen(0x8800 * kBoth, word, word >> 6);
    return (j % 2 ? both : both << 4) & 0x81c0 * kBoth;
  }
}

// A lane's share of a bf12 pack: its word of each plane.
struct PlaneWords {
  uint32_t at[kPlanes];

  __device__ __forceinline__ PlaneWords operator+(uint32_t addend) const {
    return {at[0] + addend, at[1] + addend, at[2] + addend};
  }
};

// A lane's share of a pack in any format.
template <Format kFormat>
using Word = std::conditional_t<has_nibbles(kFormat), uint32_t, PlaneWords>;

// What one pack is widened with. `widener(word, j)` is pair j of one of its words.
template <class T, Format kFormat>
struct Widener;

// Some leave out a power of two, by which the sums are then multiplied.
template <class T, Format kFormat>
constexpr float kRest = kFormat == Format::kNvfp4                        ? 0x1p7f
                        : is_int4(kFormat) && !std::is_same_v<T, __half> ? 4
                                                                         : 1;

// Both nibbles of a byte are read where they lie, which spares the upper one a shift.
template <class T>
struct Widener<T, Format::kInt4Zp> {
  T scale, raised_zero;

  __device__ __forceinline__ static Widener of(T scale, uint32_t zero) {
    return {scale, bit_cast<T>(uint16_t(kBase + zero))};
  }

  __device__ __forceinline__ Pair<T> operator()(uint32_t word, int j) const {
    const uint32_t bytes = word >> 8 * (j / 2);
    return __hmul2_rn(j % 2 ? upper(bytes) : lower(bytes), {scale, scale});
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  // In the mantissa of 1024 a nibble counts whole numbers, and in that of bf16's 32, quarters.
  static constexpr uint32_t kBase = kIsHalf ? 0x6400 : 0x4200;

  __device__ __forceinline__ Pair<T> less_zero(Pair<T> raised) const {
    return __hsub2(raised, {raised_zero, raised_zero});
  }

  __device__ __forceinline__ Pair<T> lower(uint32_t bytes) const {
    return less_zero(bit_cast<Pair<T>>(masked_into(bytes, 0x0f * kBoth, kBase * kBoth)));
  }

  // In bf16 it reaches into the exponent, but the subnormals and the first binade share one step.
  __device__ __forceinline__ Pair<T> upper(uint32_t bytes) const {
    const uint32_t raised = masked_into(bytes, 0xf0 * kBoth, kIsHalf * kBase * kBoth);
    return __hfma2(bit_cast<Pair<T>>(raised), pair_of<T>(kIsHalf ? 0x1p-4f : 0x1p127f),
                   less_zero(pair_of<T>(kIsHalf ? 1024 - 1024 / 16 : 32)));
  }
};

template <class T>
struct Widener<T, Format::kInt4> {
  T scale;

  __device__ __forceinline__ Pair<T> operator()(uint32_t word, int j) const {
    return Widener<T, Format::kInt4Zp>::of(scale, 8)(word, j);
  }
};

template <class T>
struct Widener<T, Format::kMxfp4> {
  T scale;

  __device__ __forceinline__ Pair<T> operator()(uint32_t word, int j) const {
    return __hmul2_rn(product<T>(unbiased_e2m1<T>(word, j), pair_of<T>(kE2m1Bias<T>)),
                      {scale, scale});
  }
};

// An e4m3 scale leaves room in T for all but 2^7 of the e2m1's bias, so a pair takes just one
// multiplication, which is exact.
template <class T>
struct Widener<T, Format::kNvfp4> {
  Pair<T> scales;

  // From the two scales' bytes, sign-extended.
  __device__ __forceinline__ static Widener of(int first, int second) {
    const Pair<T> bias = pair_of<T>(kE2m1Bias<T> / kRest<T, Format::kNvfp4>);
    if constexpr (std::is_same_v<T, __half>) {
      return {product<T>(widen_fp8(__byte_perm(first, second, 0x40), 0), bias)};
    } else {
      const uint32_t unbiased = __byte_perm(first, second, 0x5410) << 4 & 0x87f0 * kBoth;
      return {__hmul2_rn(product<T>(unbiased, pair_of<T>(0x1p120f)), bias)};
    }
  }

  __device__ __forceinline__ Pair<T> operator()(uint32_t word, int j) const {
    const T scale = j < 2 ? scales.x : scales.y;
    return product<T>(unbiased_e2m1<T>(word, j), {scale, scale});
  }
};

// Both products are exact. No bf16 could hold the bias and a large scale together.
template <>
struct Widener<__nv_bfloat16, Format::kBf12> {
  using T = __nv_bfloat16;
  T scale;

  __device__ __forceinline__ Pair<T> operator()(PlaneWords word, int j) const {
    const uint32_t tops = __funnelshift_r(word.at[2], word.at[2], j / 2 * 4) & kTops;
    const uint32_t unbiased = __byte_perm(word.at[j / 2], tops, j % 2 ? 0x7362 : 0x5140);
    return __hmul2_rn(product<T>(unbiased, pair_of<T>(kE4m7Bias)), {scale, scale});
  }
};

// An mxfp4 scale under 2, as a trained model's are, has room for the whole bias. The same weights
// then take one multiplication too.
template <class T>
struct SmallScaleWidener {
  T raised_scale;

  __device__ __forceinline__ Pair<T> operator()(uint32_t word, int j) const {
    return product<T>(unbiased_e2m1<T>(word, j), {raised_scale, raised_scale});
  }
};

// Calls `use(wideners, zero)` with these, or with quicker ones that make the same bits. A whole
// warp gets one kind. `use` must add `zero` to each word: ptxas would otherwise do all that the two
// calls share before either, and spill it.
template <class T, Format kFormat, int kPacks, int kCols, class Use>
__device__ __forceinline__ void with_quickest(const Widener<T, kFormat> (&wideners)[kPacks][kCols],
                                              Use use) {
  if constexpr (kFormat == Format::kMxfp4) {
    uint32_t pairs[kPacks * kCols / 2], any = 0;
    memcpy(pairs, wideners, sizeof pairs);
    for (const uint32_t pair : pairs) any |= pair;
    if (__any_sync(~0u, any & 0x4000 * kBoth))
      return use(wideners, hidden(0));  // an exponent's top
    for (uint32_t& pair : pairs)
      pair = bit_cast<uint32_t>(product<T>(pair, pair_of<T>(kE2m1Bias<T>)));
    SmallScaleWidener<T> quicker[kPacks][kCols];
    memcpy(static_cast<void*>(quicker), pairs, sizeof pairs);
    use(quicker, 0);
  } else {
    use(wideners, 0);
  }
}

}  // namespace gemm_dispatch::quant
