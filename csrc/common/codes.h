// The narrow number formats, a code at a time. Plain C++, for any card and for the host tests.
#pragma once

#include <cmath>
#include <cstring>

#include "common/gemm.h"

namespace gemm_dispatch {

GD_HOST_DEVICE float float_with_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

GD_HOST_DEVICE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// With its exponent at the foot of a float's, a code is right but for the bias, subnormals and all.
GD_HOST_DEVICE float decode_e4m3(uint32_t code) {
  const uint32_t magnitude = code & 0x7f;
  return magnitude == 0x7f ? NAN : float_with_bits(code >> 7 << 31 | magnitude << 20) * 0x1p120f;
}

GD_HOST_DEVICE float decode_e2m1(uint32_t code) {
  return float_with_bits(code >> 3 << 31 | (code & 7) << 22) * 0x1p126f;
}

// From a bf16's bits, with the exponent at the foot of its own. The largest is just under 4.
constexpr float kE4m7Bias = 0x1p113f;

GD_HOST_DEVICE float decode_e4m7(uint32_t bits) { return float_with_bits(bits << 16) * kE4m7Bias; }

GD_HOST_DEVICE float decode_int4(uint32_t code, int zero = 8) { return float(int(code) - zero); }

// The least, 2^-127, comes out as 0, and NaN as infinity.
GD_HOST_DEVICE float decode_e8m0(uint32_t code) { return float_with_bits(code << 23); }

// The same with those two right: a mantissa's top bit makes 2^-127 of one, and a NaN of the other.
GD_HOST_DEVICE float decode_exact_e8m0(uint32_t code) {
  return float_with_bits(code << 23 | uint32_t(code == 0 || code == 255) << 22);
}

// Rounds to nearest even, and saturates.
GD_HOST_DEVICE uint32_t encode_e4m3(float value) {
  if (value != value) return 0x7f;
  const float magnitude = fminf(fabsf(value), 448);
  // Adding a number whose last place is the code's does the rounding.
  const float large = float_with_bits(bits_of(fmaxf(magnitude, 0x1p-6f)) & 0x7f800000) * 0x1p20f;
  const float rounded = magnitude + large - large;
  return bits_of(value) >> 31 << 7 | bits_of(rounded * 0x1p-120f) >> 20;
}

}  // namespace gemm_dispatch
