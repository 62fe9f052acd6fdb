// How a warp multiplies its share of a stage.
//
// An mma does not care in which order it meets k, as long as both operands agree. So a lane takes
// 8 consecutive k of each, which are one vector of a and two of b.
#pragma once

#include "common/gemm.h"
#include "common/mma_sync.cuh"

namespace gemm_dispatch::prenorm {

constexpr int kWarps = 8, kSummingThreads = 32 * kWarps;

// Rows of vectors, laid out as TMA swizzles them: in slices of 128 bytes, whose vectors change
// places from row to row.
template <int kRows, int Vectors>
struct alignas(1024) Panel {
  static constexpr int kVectors = Vectors, kPerLine = 8, kSlices = kVectors / kPerLine;

  uint4 slices[kSlices][kRows][kPerLine];

  __device__ __forceinline__ uint4& at(unsigned row, unsigned vector) {
    return slices[vector / kPerLine][row][(vector ^ row) % kPerLine];
  }
};

template <int Rows, int Cols, int Depth, int Stages>
struct Tiling {
  static constexpr int kRows = Rows, kCols = Cols, kDepth = Depth, kStages = Stages;

  struct Stage {
    Panel<kRows, kDepth / 8> a;
    Panel<kCols, kDepth / 4> b;
  };
};

// A warp takes a slice of 32 k, and every kStripStride-th strip of 16 rows.
template <class Tiling>
class WarpSums {
  static constexpr int kCols = Tiling::kCols, kColTiles = kCols / 8, kSlices = Tiling::kDepth / 32;
  static constexpr int kStripStride = kWarps / kSlices, kStrips = Tiling::kRows / 16 / kStripStride;

 public:
  // By slice and row: the row of d, then its sum of squares.
  using Totals = float[kSlices][Tiling::kRows][kCols + 1];

  // Stale rows and columns reach only sums that are never stored.
  __device__ __forceinline__ void add(typename Tiling::Stage& stage, int rows, int depth) {
    if (32 * slice() >= depth) return;
    const int vector = slice() * 4 + lane_in_quad();
    uint32_t b[kColTiles][8];
    GD_UNROLL
    for (int i = 0; i < 2 * kColTiles; ++i) {
      const uint4 bits = stage.b.at(i / 2 * 8 + quad(), 2 * vector + i % 2);
      uint32_t* to = b[i / 2] + i % 2 * 4;
      to[0] = to_tf32(bits.x), to[1] = to_tf32(bits.y);
      to[2] = to_tf32(bits.z), to[3] = to_tf32(bits.w);
    }
    GD_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      if (strip % 2 == 0 && top_of(strip) >= rows) break;
      const uint4 upper = stage.a.at(top_of(strip) + own_row(), vector);
      const uint4 lower = stage.a.at(top_of(strip) + own_row() + 8, vector);
      add_words(strip, upper.x, lower.x, b, 0);
      add_words(strip, upper.y, lower.y, b, 2);
      add_words(strip, upper.z, lower.z, b, 4);
      add_words(strip, upper.w, lower.w, b, 6);
    }
  }

  __device__ __forceinline__ void write(Totals& totals) const {
    GD_UNROLL
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int strip = i / 2, half = i % 2;
      float* row = totals[slice()][top_of(strip) + own_row() + 8 * half];
      GD_UNROLL
      for (int j = 0; j < 2 * kColTiles; ++j) {
        row[j / 2 * 8 + 2 * lane_in_quad() + j % 2] = products_[strip][j / 2][2 * half + j % 2];
      }
      float squares = squares_[strip][half];
      squares += __shfl_xor_sync(~0u, squares, 1);
      squares += __shfl_xor_sync(~0u, squares, 2);
      if (lane_in_quad() == 0) row[kCols] = squares;
    }
  }

 private:
  // Two quads read at once, and rows four apart have their vectors in different banks.
  __device__ __forceinline__ static int own_row() { return quad() % 2 * 4 + quad() / 2; }
  __device__ __forceinline__ static int slice() { return threadIdx.x / 32 % kSlices; }
  __device__ __forceinline__ static int top_of(int strip) {
    return 16 * (strip * kStripStride + threadIdx.x / 32 / kSlices);
  }

  // Tensor cores would truncate, which biases the sums.
  __device__ __forceinline__ static uint32_t to_tf32(uint32_t bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
  }

  // Two k of two rows. A bf16 is the top half of its own TF32.
  __device__ __forceinline__ void add_words(int strip, uint32_t upper, uint32_t lower,
                                            const uint32_t (&b)[kColTiles][8], int k) {
    const uint32_t a[4] = {upper << 16, lower << 16, upper & 0xffff0000, lower & 0xffff0000};
    GD_UNROLL
    for (int i = 0; i < 4; ++i) {
      squares_[strip][i % 2] += __uint_as_float(a[i]) * __uint_as_float(a[i]);
    }
    GD_UNROLL
    for (int tile = 0; tile < kColTiles; ++tile)
      mma_sync<float>(products_[strip][tile], a, b[tile] + k);
  }

  float products_[kStrips][kColTiles][4] = {}, squares_[kStrips][2] = {};
};

}  // namespace gemm_dispatch::prenorm
