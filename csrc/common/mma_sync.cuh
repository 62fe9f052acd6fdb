// The tensor cores' instruction for one warp. Weights take its 16-row side, and x its 8-wide one.
#pragma once

#include <type_traits>

#include "common/device.cuh"

namespace gemm_dispatch {

enum class E4m3 : uint8_t {};

// It deals rows and columns to a warp's 8 quads, and k to the 4 lanes of a quad.
__device__ __forceinline__ int quad() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int lane_in_quad() { return threadIdx.x % 4; }

// `w` is a word of column `quad`, one of column `quad + 8`, and the next word of each. `x` is the
// same two words of row `quad`. The sums are rows `2 * lane_in_quad` and the next, of each column.
template <class T, class Sum>
__device__ __forceinline__ void mma_sync(Sum (&sum)[4], const uint32_t (&w)[4], const uint32_t* x) {
#define GD_MMA(kind, in_out)                                                      \
  asm volatile("mma.sync.aligned." kind                                           \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : in_out(sum[0]), in_out(sum[1]), in_out(sum[2]), in_out(sum[3])   \
               : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x[0]), "r"(x[1]))
  if constexpr (std::is_same_v<T, int8_t>) {
    GD_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (std::is_same_v<T, E4m3>) {
    GD_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else if constexpr (std::is_same_v<T, float>) {
    GD_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else if constexpr (std::is_same_v<T, __half>) {
    GD_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    GD_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
#undef GD_MMA
}

}  // namespace gemm_dispatch
