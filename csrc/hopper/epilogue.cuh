// A consumer adds the bias, rounds, and leaves its tile in a ring of buffers, a few rows in each.
// Its storer sends them on with TMA while the consumer is at work on the next tile.
#pragma once

#include <cutlass/numeric_conversion.h>

#include <cute/arch/copy_sm90.hpp>

#include "hopper/operands.cuh"
#include "hopper/tensor_map.h"

namespace gemm_dispatch::hopper {

template <class T, class Tiling>
class StoreEpilogue {
  static constexpr int kBoxRows = Tiling::kStoreRows, kBoxCols = Tiling::kSlabCols;

 public:
  // One consumer's.
  struct alignas(1024) Storage {
    T buffers[Tiling::kStoreBuffers][kBoxRows][kBoxCols];
  };

  using Cursor = RingCursor<Tiling::kStoreBuffers>;

  // What a consumer thread fetches before the mainloop, which hides the latency.
  struct Prefetched {
    float bias[Tiling::kSlabs][2];
  };

  // A copy must stop at the end of its group, but TMA only clips at the end of a dimension. So rows
  // get two dimensions with the same stride: a window as high as the box, and the row at which the
  // window ends. Starting the box `kBoxRows - n` rows into the window writes exactly n rows.
  StoreEpilogue(const GemmShape& shape, const GemmOperands& operands)
      : out_(tensor_map(
            static_cast<T*>(operands.out) - kBoxRows * shape.out.row,
            {{shape.n, 1, kBoxCols},
             {kBoxRows, shape.out.row, kBoxRows},
             {shape.rows + 1, shape.out.row, 1},
             {shape.grouping == Grouping::kUniform ? shape.groups : 1, shape.out.group, 1}})),
        bias_(shape.has_bias ? static_cast<const T*>(operands.bias) : nullptr),
        bias_strides_(shape.bias),
        n_(shape.n) {}

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&out_);
  }

  __device__ __forceinline__ Prefetched prefetch(const Tile& tile, Seat seat) const {
    Prefetched values{};
    if (!bias_ || tile.is_tail) return values;
    GD_UNROLL
    for (int i = 0; i < 2 * Tiling::kSlabs; ++i) {
      const int col =
          slab_col(tile, seat.consumer, i / 2) + seat.warp * 16 + i % 2 * 8 + seat.lane / 4;
      if (col < n_) values.bias[i / 2][i % 2] = float(bias_[bias_strides_.at(tile.group, 0, col)]);
    }
    return values;
  }

  // The consumer's half.
  template <int kUnits>
  __device__ __forceinline__ void write(Sums<Tiling, kUnits>& sums, const Prefetched& values,
                                        Seat seat, Storage& storage, Cursor& cursor) const {
    GD_UNROLL
    for (int top = 0; top < kUnits * kRowUnit; top += kBoxRows) {
      GD_UNROLL
      for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
        cursor.await_emptied();
        GD_UNROLL
        for (int row = 0; row < lesser(kBoxRows, kUnits * kRowUnit - top); row += 2 * kRowUnit) {
          const int unit = (top + row) / kRowUnit, next = lesser(unit + 1, kUnits - 1);
          write_two_units(sums.unit(slab, unit), sums.unit(slab, next), values.bias[slab], seat,
                          storage.buffers[cursor.slot()] + row);
        }
        cute::tma_store_fence();
        arrive_as_warp(cursor.filled(), seat.lane);
        cursor.advance();
      }
    }
  }

  // The storer's half.
  __device__ __forceinline__ void store(const Tile& tile, int consumer, Storage& storage,
                                        Cursor& cursor) const {
    GD_KEEP_LOOP
    for (int top = 0; top < tile.rows; top += kBoxRows) {
      const int rows = lesser(tile.rows - top, kBoxRows);
      GD_UNROLL
      for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
        cursor.await_filled();
        cute::SM90_TMA_STORE_4D::copy(&out_, storage.buffers[cursor.slot()],
                                      slab_col(tile, consumer, slab), kBoxRows - rows,
                                      tile.first_row + top + rows, tile.batch);
        cute::tma_store_arrive();
        cute::tma_store_wait<0>();
        cursor.emptied().arrive();
        cursor.advance();
      }
    }
  }

 private:
  __device__ __forceinline__ static int slab_col(const Tile& tile, int consumer, int slab) {
    return tile.first_col + (consumer * Tiling::kSlabs + slab) * kSlab;
  }

  // Sums are (column, row) and out is (row, column): stmatrix transposes four 8 x 8 blocks on the
  // way, a warp's 16 columns of 16 rows. Each lane names where one row of one block goes.
  __device__ __forceinline__ static void write_two_units(const float* first, const float* second,
                                                         const float (&bias)[2], Seat seat,
                                                         T (*rows)[kBoxCols]) {
    const auto rounded = [&](const float* unit, int col) {
      const float* pair = unit + 2 * col;
      const auto both =
          cutlass::NumericArrayConverter<T, float, 2>{}({pair[0] + bias[col], pair[1] + bias[col]});
      return reinterpret_cast<const uint32_t&>(both);
    };
    const int row = seat.lane / 16 * 8 + seat.lane % 8;
    const int swizzled = (seat.warp * 2 + seat.lane / 8 % 2) ^ (seat.lane % 8 * kBoxCols / kSlab);
    if (kBoxCols < kSlab && seat.warp * 16 >= kBoxCols) return;
    cute::SM90_U16x8_STSM_T::copy(rounded(first, 0), rounded(first, 1), rounded(second, 0),
                                  rounded(second, 1),
                                  reinterpret_cast<cute::uint128_t*>(rows[row])[swizzled]);
  }

  CUtensorMap out_;
  const T* bias_;
  Strides bias_strides_;
  int n_;
};

}  // namespace gemm_dispatch::hopper
