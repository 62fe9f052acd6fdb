// A block multiplies one output tile at a time. Slices of K go from global memory, an element at a
// time so that nothing has to be aligned, through registers into shared memory as floats.
#pragma once

#include "common/device.cuh"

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

// A slice of one operand in shared memory, K outermost.
template <class Side, int kDepth>
struct Slice {
  static constexpr int kPitch =
      Side::kSize + 4;  // spreads a row over the banks; keeps runs aligned
  alignas(16) float values[kDepth * kPitch];

  __device__ void read(int k, int thread, float (&owned)[Side::kOwned]) const {
    GD_UNROLL
    for (int i = 0; i < Side::kOwned; ++i)
      owned[i] = values[k * kPitch + Side::position(thread, i)];
  }
};

// Carries one thread's share of each slice. Neighbouring threads take elements that are neighbours
// in global memory, whichever way the operand is stored.
template <class T, class Side, class Tile>
class SliceLoader {
  using Shared = Slice<Side, Tile::kDepth>;
  static constexpr int kShare = Side::kSize * Tile::kDepth / Tile::kThreads;
  static_assert(Tile::kThreads % Side::kSize == 0 && Tile::kThreads % Tile::kDepth == 0);

 public:
  __device__ explicit SliceLoader(const Strides& strides) : strides_(strides) {
    const int thread = threadIdx.x;
    const bool along_k = strides.col <= strides.row || strides.row == 0;
    row_ = along_k ? thread / Tile::kDepth : thread % Side::kSize;
    k_ = along_k ? thread % Tile::kDepth : thread / Side::kSize;
    row_step_ = along_k ? Tile::kThreads / Tile::kDepth : 0;
    k_step_ = along_k ? 0 : Tile::kThreads / Side::kSize;
  }

  // Only `rows` by `depth` elements exist from `corner` on; the rest of the slice is zero.
  __device__ void fetch(const T* corner, int rows, int depth) {
    const T* source = corner + strides_.at(0, row_, k_);
    const int64_t step = strides_.at(0, row_step_, k_step_);
    GD_UNROLL
    for (int i = 0; i < kShare; ++i, source += step) {
      const bool exists = row_ + i * row_step_ < rows && k_ + i * k_step_ < depth;
      fetched_[i] = exists ? *source : round_to<T>(0.f);
    }
  }

  __device__ void publish(Shared& slice) const {
    GD_UNROLL
    for (int i = 0; i < kShare; ++i) {
      slice.values[(k_ + i * k_step_) * Shared::kPitch + row_ + i * row_step_] =
          to_float(fetched_[i]);
    }
  }

 private:
  const Strides strides_;
  int row_, k_, row_step_, k_step_;
  T fetched_[kShare];
};

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads)
    hgemm_kernel(const GemmShape shape, const GemmOperands operands) {
  using Rows = typename Tile::Rows;
  using Cols = typename Tile::Cols;
  __shared__ RowTiles<Rows::kSize> row_tiles;
  __shared__ Slice<Rows, Tile::kDepth> x_slice;
  __shared__ Slice<Cols, Tile::kDepth> w_slice;

  const Groups groups = Groups::of(shape, operands.counts);
  row_tiles.build(groups, PortableScan{});
  const int col_tiles = ceil_div(shape.n, Cols::kSize);
  const int tiles = row_tiles.size(groups) * col_tiles;
  const int row_thread = threadIdx.x / Cols::kThreads, col_thread = threadIdx.x % Cols::kThreads;
  SliceLoader<T, Rows, Tile> x_loader(shape.x);
  SliceLoader<T, Cols, Tile> w_loader(shape.w);

  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    // Locate the tile. The tail is a product of depth 0 with no bias.
    const Group group = row_tiles.find(groups, tile / col_tiles);
    const bool is_tail = group.index == groups.size;
    const int rows_before = (tile / col_tiles - group.first_tile) * Rows::kSize;
    const int first_row = group.first_row + rows_before, first_col = tile % col_tiles * Cols::kSize;
    const int rows = group.rows - rows_before, cols = shape.n - first_col;
    const T* x = static_cast<const T*>(operands.x) + shape.x.at(group.index, first_row, 0);
    const T* w = static_cast<const T*>(operands.w) + shape.w.at(group.index, first_col, 0);

    // Multiply each slice while the next one is on its way.
    float sums[Rows::kOwned][Cols::kOwned] = {};
    int depth = is_tail ? 0 : shape.k;
    x_loader.fetch(x, rows, depth);
    w_loader.fetch(w, cols, depth);
    while (depth > 0) {
      __syncthreads();
      x_loader.publish(x_slice);
      w_loader.publish(w_slice);
      __syncthreads();

      depth -= Tile::kDepth;
      x += Tile::kDepth * shape.x.col;
      w += Tile::kDepth * shape.w.col;
      x_loader.fetch(x, rows, depth);
      w_loader.fetch(w, cols, depth);

      GD_UNROLL
      for (int k = 0; k < Tile::kDepth; ++k) {
        float xs[Rows::kOwned], ws[Cols::kOwned];
        x_slice.read(k, row_thread, xs);
        w_slice.read(k, col_thread, ws);
        GD_UNROLL
        for (int i = 0; i < Rows::kOwned; ++i) {
          GD_UNROLL
          for (int j = 0; j < Cols::kOwned; ++j) sums[i][j] = fmaf(xs[i], ws[j], sums[i][j]);
        }
      }
    }

    // Add the bias, round and store.
    const T* bias = static_cast<const T*>(operands.bias) + shape.bias.at(group.index, 0, first_col);
    T* out = static_cast<T*>(operands.out) + shape.out.at(group.index, first_row, first_col);
    GD_UNROLL
    for (int j = 0; j < Cols::kOwned; ++j) {
      const int col = Cols::position(col_thread, j);
      if (col >= cols) continue;
      const float offset = shape.has_bias && !is_tail ? to_float(bias[col * shape.bias.col]) : 0.f;
      GD_UNROLL
      for (int i = 0; i < Rows::kOwned; ++i) {
        const int row = Rows::position(row_thread, i);
        if (row < rows) out[shape.out.at(0, row, col)] = round_to<T>(sums[i][j] + offset);
      }
    }
  }
}

}  // namespace gemm_dispatch::hgemm
