// Turns 4-bit weights into e4m3, exactly, in registers. A byte permutation takes four nibbles as
// its selectors, and so looks them all up in a table of eight bytes. The pipe that permutes is the
// busiest, so all else is done by multiplying. Constants are hidden, since ptxas writes a known one
// to a register anew for each permutation.
#pragma once

#include "quant/formats.h"
#ifdef __CUDACC__
#include "quant/widen.cuh"
#endif

namespace gemm_dispatch::quant {

#ifdef __CUDACC__  // the host tests have their own
// Unlike __byte_perm, it heeds the selectors' top bits.
__device__ __forceinline__ uint32_t permuted(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

__device__ __forceinline__ uint32_t high_half(uint32_t word) {
  return __dp2a_lo(word, 0x0100u, 0u);
}
#endif

struct ByteTable {
  uint32_t low, high;

  // The entries for one half of a word. A nibble whose top bit is set gets eight copies of its
  // entry's top bit instead.
  __device__ __forceinline__ uint32_t operator()(uint32_t word, int half) const {
    return permuted(low, high, half ? high_half(word) : word);
  }
};

// Makes the values of one half of a word of int4_fp8, without their scale.
class Int4ToFp8 {
 public:
  __device__ __forceinline__ uint32_t operator()(uint32_t word, int half) const {
    uint32_t flipped = word ^ 0x88888888;
    asm("" : "+r"(flipped));  // or each half would be flipped apart
    return from_minus_8_(word, half) * two_ + from_0_(flipped, half);
  }

 private:
  // Each gives 0 for the other's nibbles if no entry has a top bit, so the negative ones are
  // halved.
  const ByteTable from_minus_8_{hidden(0xcaccced0 / 2), 0xb8c0c4c8 / 2};
  const ByteTable from_0_{hidden(0x44403800), 0x4e4c4a48};
  const uint32_t two_ = hidden(2);
};

// e4m3 has room for an e2m1 times any power of two from kMxfp4Gain down to so many halvings below.
// So groups whose scales are that close can share one sum.
constexpr float kMxfp4Gain = 64;
constexpr uint32_t kMostHalvings = 11;

// A scale that this one is a halving of, with room for others to be larger. The scale 0 stands for
// zero, and so must be no halving of another.
__device__ __forceinline__ uint32_t common_scale(uint32_t scale) {
  constexpr uint32_t kRoom = 3, kLargestFinite = 254;
  const uint32_t roomy = greater(lesser(scale + kRoom, kLargestFinite), kMostHalvings + 1);
  return scale == 0 ? 0 : greater(scale, roomy);
}

// The same for mxfp4_fp8, times kMxfp4Gain, and times their scale over a common one.
class Mxfp4ToFp8 {
 public:
  // Negated, and as if for a scale of 0.
  __device__ __forceinline__ static ByteTable magnitudes_under(uint32_t common) {
    ByteTable table = doubled({0xece8e080, 0xfcf8f4f0}, -common);
    asm("" : "+r"(table.low), "+r"(table.high));
    return table;
  }

  __device__ __forceinline__ uint32_t operator()(uint32_t word, int half, ByteTable magnitudes,
                                                 uint32_t scale) const {
    uint32_t unsigned_word = word & 0x77777777;
    asm("" : "+r"(unsigned_word));  // or each half would be masked apart
    const uint32_t negated = doubled(magnitudes, scale)(unsigned_word, half);
    return negated - ByteTable{ones_, ones_}(word, half) * 0x80;
  }

 private:
  __device__ __forceinline__ static ByteTable doubled(ByteTable table, uint32_t times) {
    return {table.low + times * 0x08080800, table.high + times * 0x08080808};
  }

  const uint32_t ones_ = hidden(0x01010101);  // looked up, they mark the positive weights
};

}  // namespace gemm_dispatch::quant
