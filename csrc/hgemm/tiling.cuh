// How a block divides an output tile among its threads.
#pragma once

#include "common/gemm.h"

namespace gemm_dispatch::hgemm {

// One side of a tile: kSize rows of x or of w, of which each thread multiplies kOwned.
template <int kSize_, int kOwned_>
struct Side {
  static constexpr int kSize = kSize_, kOwned = kOwned_, kThreads = kSize / kOwned;
  static constexpr int kRun = kOwned < 4 ? kOwned : 4;

  // Threads take turns owning short runs, so that neighbours read neighbouring banks.
  __device__ static int position(int thread, int i) {
    return (i / kRun * kThreads + thread) * kRun + i % kRun;
  }
};

template <class Rows_, class Cols_, int kDepth_>
struct Tiling {
  using Rows = Rows_;
  using Cols = Cols_;
  static constexpr int kDepth = kDepth_, kThreads = Rows::kThreads * Cols::kThreads;
};

using ShortTile = Tiling<Side<16, 2>, Side<64, 4>, 32>;
using SquareTile = Tiling<Side<128, 8>, Side<128, 8>, 16>;

// A slice of one operand in shared memory, K outermost. A Cell is a float, or an int of four int8.
template <class Cell, class Side, int kDepth>
struct Slice {
  // The padding spreads a row over the banks, and keeps runs aligned.
  static constexpr int kPitch = Side::kSize + 4;
  alignas(16) Cell cells[kDepth * kPitch];

  __device__ void write(int k, int row, Cell cell) { cells[k * kPitch + row] = cell; }

  __device__ void read(int k, int thread, Cell (&owned)[Side::kOwned]) const {
    GD_UNROLL
    for (int i = 0; i < Side::kOwned; ++i) owned[i] = cells[k * kPitch + Side::position(thread, i)];
  }
};

}  // namespace gemm_dispatch::hgemm
