// bfloat16 for toolchains without cuda_bf16.h. Plain C++, so that the host tests compile it too.
#pragma once

#include "common/codes.h"

namespace gemm_dispatch {

struct SoftBFloat16 {
  uint16_t bits;

  // Rounds to nearest even.
  GD_HOST_DEVICE static SoftBFloat16 nearest(float value) {
    if (value != value) return {0x7fff};
    const uint32_t wide = bits_of(value);
    return {uint16_t((wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }

  GD_HOST_DEVICE float widened() const { return float_with_bits(uint32_t(bits) << 16); }
};

}  // namespace gemm_dispatch
