// A thread's place in its tile, and its sums.
#pragma once

#include "common/mma_sync.cuh"
#include "common/opaque.cuh"
#include "mma/tilings.h"

namespace gemm_dispatch::mma {

template <class Tiling>
struct Seat {
  static constexpr int kBandStride = Tiling::kDown * kBand;

  unsigned thread = opaque(threadIdx.x);

  // Of the warp.
  __device__ __forceinline__ int first_row() const {
    return Tiling::kDown == 1 ? 0 : thread / 32 / Tiling::kAcross * kBand;
  }

  __device__ __forceinline__ int first_col() const {
    return thread / 32 % Tiling::kAcross * Tiling::kStrips * kStrip;
  }

  // Of the thread's four rows in a band.
  __device__ __forceinline__ int row(int band, int i) const {
    return first_row() + thread % 4 * 2 + band * kBandStride + i / 2 * 8 + i % 2;
  }

  // The first of the thread's columns in a strip.
  __device__ __forceinline__ int col(int strip) const {
    return first_col() + thread % 32 / 4 * kOwnCols + strip * kStrip;
  }
};

// A thread's sums in one band.
template <class Sum, int kSlabs>
struct BandSums {
  Sum blocks[kSlabs][2][4];  // an instruction's: 16 columns by 8 rows

  // Of its four rows, and its four columns in each strip.
  __device__ __forceinline__ Sum& at(int row, int col) {
    return blocks[col / 2][row / 2][col % 2 * 2 + row % 2];
  }

  // One slice.
  template <class T>
  __device__ __forceinline__ void add(const uint32_t (&w)[kSlabs][4], const uint32_t (&x)[4]) {
    GD_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) mma_sync<T>(blocks[i / 2][i % 2], w[i / 2], x + i % 2 * 2);
  }
};

}  // namespace gemm_dispatch::mma
