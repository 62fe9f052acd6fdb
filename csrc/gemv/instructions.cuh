// The loads that strips are made of.
#pragma once

#include "common/mma_sync.cuh"
#include "common/opaque.cuh"

namespace gemm_dispatch::gemv {

struct Vector {
  uint32_t word[4];
};

// Loads are volatile, which keeps them all ahead of a step's arithmetic. Out of bounds they give 0.

// Weights are read once, so they stay out of L1, which is left to x.
__device__ __forceinline__ Vector stream_in(const void* address, bool in_bounds) {
  Vector v{};
  if (in_bounds) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
                 : "l"(address));
  }
  return v;
}

__device__ __forceinline__ Vector load(const void* address, bool in_bounds) {
  Vector v{};
  if (in_bounds) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
                 : "l"(address));
  }
  return v;
}

// For an address that only 8 divides, or halves that lie further apart. They share their sectors
// with other lanes', so even weights go through L1.
template <int kApart = sizeof(uint2)>
__device__ __forceinline__ Vector load_halves(const void* address, bool has_first,
                                              bool has_second) {
  Vector v{};
  GD_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (half ? has_second : has_first) {
      asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
                   : "=r"(v.word[2 * half]), "=r"(v.word[2 * half + 1])
                   : "l"(static_cast<const uint8_t*>(address) + half * kApart));
    }
  }
  return v;
}

// For what nobody will look at if it is out of bounds, and so is not worth zeroing.
__device__ __forceinline__ Vector load_or_garbage(const void* address, bool in_bounds) {
  Vector v;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(address), "r"(int(in_bounds)));
  return v;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address, bool in_bounds) {
  if (in_bounds) asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

__device__ __forceinline__ void prefetch_to_l1(const void* address, bool in_bounds) {
  if (in_bounds) asm volatile("prefetch.global.L1 [%0];" : : "l"(address));
}

template <class Scalar>
__device__ __forceinline__ uint32_t load_bits(const Scalar* address, bool in_bounds) {
  uint32_t bits = 0;
  if (in_bounds) {
    asm volatile("ld.global.u%2 %0, [%1];" : "=r"(bits) : "l"(address), "n"(8 * sizeof(Scalar)));
  }
  return bits;
}

// The same for a scalar of 1, 2 or 4 bytes.
__device__ __forceinline__ uint32_t load_bits(const void* address, int bytes, bool in_bounds) {
  uint32_t bits = 0;
  asm volatile(
      "{ .reg .pred one, two, four;"
      "  setp.eq.s32 one, %2, 1; setp.eq.s32 two, %2, 2; setp.eq.s32 four, %2, 4;"
      "  @one ld.global.u8 %0, [%1]; @two ld.global.u16 %0, [%1]; @four ld.global.u32 %0, [%1]; }"
      : "+r"(bits)
      : "l"(address), "r"(in_bounds ? bytes : 0));
  return bits;
}

}  // namespace gemm_dispatch::gemv
