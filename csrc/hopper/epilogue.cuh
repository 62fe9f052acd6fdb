// A consumer adds the bias, rounds, and leaves its tile in a ring of buffers, a few rows in each.
// Its storer sends them on with TMA while the consumer is at work on the next tile.
#pragma once

#include <cutlass/numeric_conversion.h>

#include <cute/arch/copy_sm90.hpp>

#include "hopper/operands.cuh"
#include "hopper/row_window.h"

namespace gemm_dispatch::hopper {

template <class T, class Tiling>
class StoreEpilogue {
  static constexpr int kBoxRows = Tiling::kStoreRows, kBoxCols = Tiling::kSlabCols;
  using Window = RowWindow<kBoxRows>;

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

  StoreEpilogue(const GemmShape& shape, const GemmOperands& operands)
      : out_(Window::map(operands.out, shape.out, shape.batches(), shape.rows, shape.n, kBoxCols)),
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
    if (bias_) sums.add_to_columns(values.bias);
    GD_UNROLL
    for (int top = 0; top < kUnits * kRowUnit; top += kBoxRows) {
      GD_UNROLL
      for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
        cursor.await_emptied();
        GD_UNROLL
        for (int row = 0; row < lesser(kBoxRows, kUnits * kRowUnit - top); row += 2 * kRowUnit) {
          const int unit = (top + row) / kRowUnit, next = lesser(unit + 1, kUnits - 1);
          write_two_units(sums.unit(slab, unit), sums.unit(slab, next), seat,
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
    // One copy is always queued behind the one that is awaited.
    const cutlass::arch::ClusterBarrier* previous = nullptr;
    GD_KEEP_LOOP
    for (int top = 0; top < tile.rows; top += kBoxRows) {
      const Window window(tile.first_row + top, tile.rows - top);
      GD_UNROLL
      for (int slab = 0; slab < Tiling::kSlabs; ++slab, cursor.advance()) {
        cursor.await_filled();
        cute::SM90_TMA_STORE_4D::copy(&out_, storage.buffers[cursor.slot()],
                                      slab_col(tile, consumer, slab), window.start, window.end,
                                      tile.batch);
        cute::tma_store_arrive();
        cute::tma_store_wait<1>();
        if (previous) previous->arrive();
        previous = &cursor.emptied();
      }
    }
    cute::tma_store_wait<0>();
    previous->arrive();
  }

 private:
  __device__ __forceinline__ static int slab_col(const Tile& tile, int consumer, int slab) {
    return tile.first_col + (consumer * Tiling::kSlabs + slab) * kSlab;
  }

  // Sums are (column, row) and out is (row, column): stmatrix transposes four 8 x 8 blocks on the
  // way, a warp's 16 columns of 16 rows. Each lane names where one row of one block goes.
  __device__ __forceinline__ static void write_two_units(const float* first, const float* second,
                                                         Seat seat, T (*rows)[kBoxCols]) {
    const auto rounded = [](const float* unit, int col) {
      const float* pair = unit + 2 * col;
      const auto both = cutlass::NumericArrayConverter<T, float, 2>{}({pair[0], pair[1]});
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
