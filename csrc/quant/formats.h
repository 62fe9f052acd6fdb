// What the bytes of a quantised operand mean. Plain C++, so that the host tests compile it too.
//
//   format      value                scale
//   fp8_block   e4m3                 fp32, bf16 or e8m0 for 128 x 128 weights; fp32 for 1 x 128 of
//   x int8        int8                 for a row: fp16, bf16 or fp32, and x's always fp32 int4 a
//   nibble, less 8     fp16, bf16 or fp32, for 32, 64 or 128 of a row mxfp4       an e2m1 nibble
//   e8m0, for 32 of a row
//
// A 4-bit weight is its value times its scale, each of the three rounded to the activations' type.
// The 8-bit formats scale sums instead, in fp32.
#pragma once

#include "common/gemm.h"

namespace gemm_dispatch::quant {

constexpr int kFp8Block = 128;

// Nibbles come in packs of 32, whole ones even at the end of a row. A pack is four 32-bit words in
// the order that tensor cores deal k to the lanes of a quad: `word[t] >> 4 * j & 0x000f000f` holds
// k = 8 * j + 2 * t and the one after it.
constexpr int kPack = 32, kPackBytes = 16;

// How many nibbles into its row k lies, a byte's low one first.
GD_HOST_DEVICE constexpr int nibble_of(int k) {
  return k / kPack * kPack + k % 8 / 2 * 8 + k % 2 * 4 + k % kPack / 8;
}

// Activations become `x * (1 / scale)`, rounded to nearest even. A block of zeros gets a tiny scale
// rather than none, and a NaN stays one.
GD_HOST_DEVICE float activation_scale(Format format, float largest_magnitude) {
  constexpr float kLeast = 0x1p-100f;
  const float per_step = format == Format::kInt8 ? 1 / 127.f : 1 / 448.f;
  return (largest_magnitude < kLeast ? kLeast : largest_magnitude) * per_step;
}

}  // namespace gemm_dispatch::quant
