// Turns 4-bit weights into e4m3, exactly, in registers. A byte permutation takes four nibbles as
// its selectors, and so looks them all up in a table of eight bytes.
#pragma once

#include "quant/formats.h"

namespace gemm_dispatch::quant {

struct ByteTable {
  uint32_t low, high;

  // The entries for one half of a word, whose nibbles' top bits are ignored.
  __device__ __forceinline__ uint32_t operator()(uint32_t word, int half) const {
    uint32_t low_bits = word & 0x77777777;
    asm("" : "+r"(low_bits));  // or each half would be masked apart
    return select(low_bits >> 16 * half);
  }

  __device__ __forceinline__ uint32_t select(uint32_t nibbles) const {
#ifdef __CUDACC__  // whose __byte_perm would clear those bits once more
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(nibbles));
    return bytes;
#else
    return __byte_perm(low, high, nibbles);
#endif
  }
};

// The values of one half of a word of int4_fp8, without their scale.
__device__ __forceinline__ uint32_t int4_to_fp8(uint32_t word, int half) {
  constexpr ByteTable kFromMinus8{0xcaccced0, 0xb8c0c4c8}, kFrom0{0x44403800, 0x4e4c4a48};
  const uint32_t by_top_bit = (word >> 1 & 0x44444444) | 0x32103210;
  return ByteTable{kFromMinus8(word, half), kFrom0(word, half)}.select(by_top_bit >> 16 * half);
}

// e4m3 has room for an e2m1 times any power of two from kMxfp4Gain down to so many halvings below.
// So groups whose scales are that close can share one sum.
constexpr float kMxfp4Gain = 64;
constexpr int kMostHalvings = 11;

// The same for mxfp4_fp8, times kMxfp4Gain, and halved so many times.
__device__ __forceinline__ uint32_t mxfp4_to_fp8(uint32_t word, int half, uint32_t halvings) {
  const ByteTable magnitudes{0x6c686000 - halvings * 0x08080800,
                             0x7c787470 - halvings * 0x08080808};
  const uint32_t on_top = __byte_perm(word << 4, word, half ? 0x7362 : 0x5140);
  return magnitudes(word, half) | (on_top & 0x80808080);
}

}  // namespace gemm_dispatch::quant
