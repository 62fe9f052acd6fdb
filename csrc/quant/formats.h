// What the bytes of a quantised operand mean. Plain C++, so that the host tests compile it too.
//
// clang-format off
//   format     value                 scale of the weights                     third part
//   fp8_block  e4m3                  fp32, bf16 or e8m0, for 128 x 128
//   fp8        e4m3                  fp16, bf16 or fp32, for a row
//   int8       int8                  the same
//   bf12       e4m7                  e8m0, for 128 of a row
//   int4       a nibble, less 8      the same, or for 32, 64 or 128 of a row
//   int4_zp    less its zero point   as int4                                  a byte for each scale
//   mxfp4      an e2m1 nibble        e8m0, for 32 of a row
//   nvfp4      an e2m1 nibble        e4m3, for 16 of a row                    fp32, for a row
//   int4_fp8, mxfp4_fp8: as int4 and mxfp4, for fp8 activations
// clang-format on
//
// A 4-bit weight is its value times its scale, each of the three rounded to the activations' type.
// Beside fp8 activations only int4's scale is, and in bf12 only the product. The 8-bit formats'
// scales, and nvfp4's global one, multiply sums instead, in fp32. Activations have fp32 scales, and
// no two of their rows share one.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "common/codes.h"

namespace gemm_dispatch::quant {

constexpr int kFp8Block = 128;

GD_HOST_DEVICE constexpr bool is_fp8(Format format) {
  return format == Format::kFp8Block || format == Format::kFp8;
}

GD_HOST_DEVICE constexpr bool is_packed(Format format) { return format >= Format::kBf12; }

GD_HOST_DEVICE constexpr bool has_nibbles(Format format) { return format >= Format::kInt4; }

GD_HOST_DEVICE constexpr bool has_nibbles_for_fp8(Format format) {
  return format == Format::kInt4Fp8 || format == Format::kMxfp4Fp8;
}

GD_HOST_DEVICE constexpr bool takes_fp8(Format format) {
  return is_fp8(format) || has_nibbles_for_fp8(format);
}

// bf12's weights widen to bf16 alone.
GD_HOST_DEVICE constexpr bool takes_fp16(Format format) { return format != Format::kBf12; }

// Whether the scales are floats of a run-time type, for groups of a run-time size.
GD_HOST_DEVICE constexpr bool is_int4(Format format) {
  return format == Format::kInt4 || format == Format::kInt4Zp || format == Format::kInt4Fp8;
}

// Calls `use` with `format` as a std::integral_constant, if it is kFirst or a later one.
template <Format kFirst = Format::kPlain, class Use>
auto with_format(Format format, Use use) {
  if constexpr (kFirst < Format::kMxfp4Fp8) {
    constexpr auto kNext = static_cast<Format>(static_cast<int>(kFirst) + 1);
    if (format >= kNext) return with_format<kNext>(format, use);
  }
  if (format != kFirst) throw std::invalid_argument("these kernels do not take this format");
  return use(std::integral_constant<Format, kFirst>{});
}

// How many rows of weights share a scale.
GD_HOST_DEVICE constexpr int block_rows(Format format) {
  return format == Format::kFp8Block ? kFp8Block : 1;
}

// Nibbles come in packs of 32, whole ones even at the end of a row. A pack is four 32-bit words in
// the order that tensor cores deal k to the lanes of a quad: `word[t] >> 4 * j & 0x000f000f` holds
// k = 8 * j + 2 * t and the one after it.
constexpr int kPack = 32, kPackBytes = 16;

// bf12 comes in bales of two packs, whole ones too. A bale is three planes of 32 bytes, and word
// 2 * t + p of each is lane t's share of pack p:
//
//   plane 0   the low bytes of the pairs at j = 0 and 1, as a bf16 has them
//   plane 1   those at j = 2 and 3
//   plane 2   under kTops, plane 0's high bytes; and once rotated right by 4, plane 1's
constexpr int kBale = 2 * kPack, kPlanes = 3, kPlaneBytes = 32, kBaleBytes = kPlanes * kPlaneBytes;
constexpr uint32_t kTops = 0x87878787;

// Of a packed format's value.
GD_HOST_DEVICE constexpr int value_bits(Format format) { return has_nibbles(format) ? 4 : 12; }

// Those that hold the first k of a row.
GD_HOST_DEVICE constexpr int packed_bytes(Format format, int k) {
  return has_nibbles(format) ? ceil_div(k, kPack) * kPackBytes : ceil_div(k, kBale) * kBaleBytes;
}

// What a kernel loads of a packed format's scales at a time.
template <Format kFormat>
using ScaleBits = std::conditional_t<is_int4(kFormat), uint16_t, uint8_t>;

// How many weights are sure to share a scale.
GD_HOST_DEVICE constexpr int scale_span(Format format) {
  return format == Format::kBf12 ? 4 * kPack : format == Format::kNvfp4 ? kPack / 2 : kPack;
}

// How many nibbles into its row k lies, a byte's low one first.
GD_HOST_DEVICE constexpr int nibble_of(int k) {
  return k / kPack * kPack + k % 8 / 2 * 8 + k % 2 * 4 + k % kPack / 8;
}

// 8-bit tensor cores deal k in fours, so there half h of `word[t]` runs from k = 16 * h + 4 * t.
GD_HOST_DEVICE constexpr int nibble_for_fp8_of(int k) {
  return k / kPack * kPack + k % 16 / 4 * 8 + k % kPack / 16 * 4 + k % 4;
}

// One of a row's bf12 values, for decode_e4m7.
GD_HOST_DEVICE uint32_t e4m7_at(const uint8_t* row, int k) {
  const uint8_t* word = row + int64_t(k / kBale) * kBaleBytes + k % 8 / 2 * 8 + k / kPack % 2 * 4;
  const uint8_t* tops = word + 2 * kPlaneBytes;
  const int plane = k / 16 % 2, byte = k / 8 % 2 * 2 + k % 2;
  const uint32_t top = plane ? tops[byte] >> 4 | tops[(byte + 1) % 4] << 4 : tops[byte];
  return (top & uint8_t(kTops)) << 8 | word[plane * kPlaneBytes + byte];
}

// Activations become `x * (1 / scale)`, rounded to nearest even. A block of zeros gets a tiny scale
// rather than none, and a NaN stays one.
GD_HOST_DEVICE float activation_scale(Format format, float largest_magnitude, bool is_power) {
  constexpr float kLeast = 0x1p-100f;
  const float per_step = format == Format::kInt8 ? 1 / 127.f : 1 / 448.f;
  const float least = (largest_magnitude < kLeast ? kLeast : largest_magnitude) * per_step;
  constexpr uint32_t kMantissa = (1 << 23) - 1;
  const bool rounds_up = is_power && least < INFINITY;
  return rounds_up ? float_with_bits((bits_of(least) + kMantissa) & ~kMantissa) : least;
}

}  // namespace gemm_dispatch::quant
