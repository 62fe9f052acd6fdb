// A strip is one warp's share of the output: up to 8 rows by a few columns. Its weights go from
// memory straight into mma.sync's 16-row operand, and its rows of x into the 8-wide one.
//
// An mma does not care in which order it meets k, as long as both operands agree. So a lane takes
// whatever 8 consecutive k one 16-byte load brings, and nothing passes through shared memory.
#pragma once

#include <type_traits>

#include "common/device.cuh"

namespace gemm_dispatch::gemv {

constexpr int kRows = 8;
constexpr int kVector = 8;  // elements in a load

struct Vector {
  uint32_t pair[4];
};

// Weights are read once, so they stay out of L1, which is left to x.
__device__ __forceinline__ Vector stream_in(const void* address, bool in_bounds) {
  Vector v{};
  if (in_bounds) {
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.pair[0]), "=r"(v.pair[1]), "=r"(v.pair[2]), "=r"(v.pair[3])
                 : "l"(address));
  }
  return v;
}

__device__ __forceinline__ Vector load(const void* address, bool in_bounds) {
  Vector v{};
  if (in_bounds) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.pair[0]), "=r"(v.pair[1]), "=r"(v.pair[2]), "=r"(v.pair[3])
                 : "l"(address));
  }
  return v;
}

template <class T>
__device__ __forceinline__ void mma(float (&sum)[4], const uint32_t (&w)[4], const uint32_t* x) {
#define GD_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
               : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x[0]), "r"(x[1]))
  if constexpr (std::is_same_v<T, __half>) {
    GD_MMA("f16");
  } else {
    GD_MMA("bf16");
  }
#undef GD_MMA
}

// mma.sync deals rows and columns to a warp's 8 quads, and k to the 4 lanes of a quad.
__device__ __forceinline__ int quad() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int lane_in_quad() { return threadIdx.x % 4; }

template <class T>
struct StripInputs {
  const T* x;  // the strip's first row
  const T* w;  // its first column
  int64_t x_stride, w_stride;
  int rows, cols, k;  // `cols` may exceed the strip's width, or be negative
};

// Weights stored [N, K]. A quad reads 64 consecutive bytes of columns `quad` and `quad + 8`.
template <class T>
struct RowMajorStrip {
  using Element = T;
  static constexpr int kCols = 16, kLoads = 4, kStep = kLoads * 4 * kVector;
  static constexpr int kResidentBlocks = 3;

  float sum[4] = {};

  __device__ __forceinline__ void accumulate(const StripInputs<T>& in, int first_k) {
    const int k = first_k + lane_in_quad() * kVector;
    const T* x_at = in.x + quad() * in.x_stride + k;
    const T* w_at = in.w + quad() * in.w_stride + k;
    Vector low[kLoads], high[kLoads], x[kLoads];
    GD_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int ahead = i * 4 * kVector;
      const bool in_k = k + ahead < in.k;
      low[i] = stream_in(w_at + ahead, in_k && quad() < in.cols);
      high[i] = stream_in(w_at + 8 * in.w_stride + ahead, in_k && quad() + 8 < in.cols);
      x[i] = load(x_at + ahead, in_k && quad() < in.rows);
    }
    GD_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      GD_UNROLL
      for (int p = 0; p < 4; p += 2) {
        mma<T>(sum, {low[i].pair[p], high[i].pair[p], low[i].pair[p + 1], high[i].pair[p + 1]},
               x[i].pair + p);
      }
    }
  }

  __device__ __forceinline__ void write(float (&strip)[kRows][kCols]) const {
    GD_UNROLL
    for (int i = 0; i < 4; ++i) strip[2 * lane_in_quad() + i % 2][quad() + i / 2 * 8] = sum[i];
  }
};

// Weights stored [K, N]. A lane reads 8 x 8 patches, and transposes them in registers.
template <class T>
struct ColumnMajorStrip {
  using Element = T;
  static constexpr int kCols = 8 * kVector, kPatches = 2, kStep = kPatches * 4 * kVector;
  static constexpr int kResidentBlocks = 2;

  float sum[4][4] = {};  // by pair of columns

  __device__ __forceinline__ void accumulate(const StripInputs<T>& in, int first_k) {
    Vector w[kPatches][kVector], x[kPatches];
    GD_UNROLL
    for (int patch = 0; patch < kPatches; ++patch) {
      const int k = first_k + (patch * 4 + lane_in_quad()) * kVector, col = quad() * kVector;
      const T* w_at = in.w + k * in.w_stride + col;
      GD_UNROLL
      for (int i = 0; i < kVector; ++i, w_at += in.w_stride) {
        w[patch][i] = stream_in(w_at, k < in.k && col < in.cols);
      }
      x[patch] = load(in.x + quad() * in.x_stride + k, k < in.k && quad() < in.rows);
    }
    GD_UNROLL
    for (int patch = 0; patch < kPatches; ++patch) multiply(w[patch], x[patch]);
  }

  __device__ __forceinline__ void multiply(const Vector (&w)[kVector], const Vector& x) {
    GD_UNROLL
    for (int i = 0; i < kVector; i += 4) {
      GD_UNROLL
      for (int p = 0; p < 4; ++p) {
        const auto even = [&](int j) {
          return __byte_perm(w[j].pair[p], w[j + 1].pair[p], 0x5410);
        };
        const auto odd = [&](int j) { return __byte_perm(w[j].pair[p], w[j + 1].pair[p], 0x7632); };
        mma<T>(sum[p], {even(i), odd(i), even(i + 2), odd(i + 2)}, x.pair + i / 2);
      }
    }
  }

  __device__ __forceinline__ void write(float (&strip)[kRows][kCols]) const {
    GD_UNROLL
    for (int p = 0; p < 4; ++p) {
      GD_UNROLL
      for (int i = 0; i < 4; ++i) {
        strip[2 * lane_in_quad() + i % 2][quad() * kVector + 2 * p + i / 2] = sum[p][i];
      }
    }
  }
};

}  // namespace gemm_dispatch::gemv
