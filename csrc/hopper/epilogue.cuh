// A consumer finishes its sums, rounds them, and leaves its tile in a ring of buffers, a few rows
// in each. Its storer sends them on with TMA while the consumer is at work on the next tile.
#pragma once

#include <cutlass/numeric_conversion.h>

#include <cute/arch/copy_sm90.hpp>

#include "hopper/columns.cuh"
#include "hopper/row_weights.cuh"
#include "hopper/row_window.h"

namespace gemm_dispatch::hopper {

// Sums are (column, row) and out is (row, column): stmatrix transposes four 8 x 8 blocks on the
// way, each a warp's 8 outputs of one unit. A lane's `to` is where row `lane % 8` of block
// `lane / 8` goes.
template <class T, class Columns>
__device__ __forceinline__ void round_and_transpose(const float* sums, int units,
                                                    const Columns& columns, void* to) {
  constexpr int kOutputs = Columns::kOutputs;
  uint32_t blocks[4] = {};
  GD_UNROLL
  for (int i = 0; i < lesser(units * kOutputs, 4); ++i) {
    const float* unit = sums + i / kOutputs * kSumsPerUnit;
    const auto rounded = cutlass::NumericArrayConverter<T, float, 2>{}(
        {columns.output(unit, i % kOutputs, 0), columns.output(unit, i % kOutputs, 1)});
    blocks[i] = reinterpret_cast<const uint32_t&>(rounded);
  }
  cute::SM90_U16x8_STSM_T::copy(blocks[0], blocks[1], blocks[2], blocks[3],
                                *static_cast<cute::uint128_t*>(to));
}

// For epilogues whose consumers meet in shared memory.
template <class Tiling>
__device__ __forceinline__ void sync_consumers() {
  cutlass::arch::NamedBarrier::sync(Tiling::kConsumers * kWarpgroup, 0);
}

template <class T, class Tiling, class Columns>
class StoreEpilogue {
  static constexpr int kOutputs = Columns::kOutputs;
  static constexpr int kBoxRows = Tiling::kStoreRows, kBoxCols = Tiling::kSlabCols / 2 * kOutputs;
  static constexpr int kUnitsAtOnce = 4 / kOutputs;
  static_assert(kBoxRows % (kUnitsAtOnce * kRowUnit) == 0);
  using Window = RowWindow<kBoxRows>;
  using Terms = typename Bias<T, Tiling>::Terms;

 public:
  static constexpr bool kHasStorer = true, kHasFinish = false;

  struct alignas(1024) Storage {
    T buffers[Tiling::kConsumers][Tiling::kStoreBuffers][kBoxRows][kBoxCols];
  };

  using Cursor = RingCursor<Tiling::kStoreBuffers>;

  StoreEpilogue(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : out_(Window::map(operands.out, shape.out, shape.batches(), shape.rows,
                         shape.n / 2 * kOutputs, kBoxCols)),
        bias_(shape, operands),
        row_weights_(operands),
        columns_(columns) {}

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&out_);
  }

  __device__ __forceinline__ Terms prefetch(const Tile& tile, Seat seat) const {
    row_weights_.prefetch(tile, seat);
    return bias_.fetch(tile, seat, columns_);
  }

  // The consumer's half.
  template <int kUnits>
  __device__ __forceinline__ void write(const Tile& tile, Sums<Tiling, kUnits>& sums,
                                        const Terms& bias, Seat seat, Storage& storage,
                                        Cursor& cursor) const {
    bias_.add(bias, sums);
    GD_UNROLL
    for (int top = 0; top < kUnits * kRowUnit; top += kBoxRows) {
      row_weights_.apply(tile, seat, sums, top / kRowUnit, kBoxRows / kRowUnit);
      GD_UNROLL
      for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
        cursor.await_emptied();
        GD_UNROLL
        for (int row = 0; row < lesser(kBoxRows, kUnits * kRowUnit - top);
             row += kUnitsAtOnce * kRowUnit) {
          const int unit = (top + row) / kRowUnit;
          write_units(sums.unit(slab, unit), kUnits - unit, seat,
                      storage.buffers[seat.consumer][cursor.slot()] + row);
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
        const int col = tile.first_col + (consumer * Tiling::kSlabs + slab) * kSlab;
        cursor.await_filled();
        cute::SM90_TMA_STORE_5D::copy(&out_, storage.buffers[consumer][cursor.slot()],
                                      col / 2 * kOutputs, window.start, window.end, window.wrap,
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
  __device__ __forceinline__ void write_units(const float* sums, int units, Seat seat,
                                              T (*rows)[kBoxCols]) const {
    if (Tiling::kSlabCols < kSlab && seat.warp * 16 >= Tiling::kSlabCols) return;
    const int block = seat.lane / 8, row = block / kOutputs * kRowUnit + seat.lane % 8;
    const int swizzled =
        (seat.warp * kOutputs + block % kOutputs) ^ (seat.lane % 8 * kBoxCols / kSlab);
    round_and_transpose<T>(sums, units, columns_, rows[row] + 8 * swizzled);
  }

  CUtensorMap out_;
  Bias<T, Tiling> bias_;
  RowWeights<T, Tiling, Columns> row_weights_;
  Columns columns_;
};

}  // namespace gemm_dispatch::hopper
