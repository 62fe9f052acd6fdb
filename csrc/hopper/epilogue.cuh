// A consumer finishes its sums, rounds them, and leaves its tile in a ring of buffers, a few rows
// in each. Its storer sends them on with TMA while the consumer is at work on the next tile.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "hopper/columns.cuh"
#include "hopper/row_weights.cuh"
#include "hopper/row_window.h"

namespace gemm_dispatch::hopper {

// Sums are (column, row) and out is (row, column): stmatrix transposes four 8 x 8 blocks on the
// way, each a warp's 8 outputs of one unit. A lane's `to` is where row `lane % 8` of block
// `lane / 8` goes.
template <class T, class Columns>
__device__ __forceinline__ void round_and_transpose(float* sums, int units, const Columns& columns,
                                                    ResultType<T> type, void* to) {
  constexpr int kOutputs = Columns::kOutputs;
  columns.activate(sums, lesser(units, 4 / kOutputs));
  uint32_t blocks[4] = {};
  type.with([&](auto element) {
    GD_UNROLL
    for (int i = 0; i < lesser(units * kOutputs, 4); ++i) {
      const float* two = sums + i / kOutputs * kSumsPerUnit + i % kOutputs * 2;
      blocks[i] = rounded_pair<decltype(element)>(two);
    }
  });
  cute::SM90_U16x8_STSM_T::copy(blocks[0], blocks[1], blocks[2], blocks[3],
                                *static_cast<cute::uint128_t*>(to));
}

// For epilogues whose consumers meet in shared memory.
template <class Tiling>
__device__ __forceinline__ void sync_consumers() {
  cutlass::arch::NamedBarrier::sync(Tiling::kConsumers * kWarpgroup, 0);
}

// Where in its tile a buffer goes.
struct Corner {
  int row, col;  // the second in out
};

// A storer's work: it sends a consumer's next `count` buffers, the i-th to `corner_of(i)`.
template <class Element, int kBuffers, int kBoxRows, int kBoxCols, class CornerOf>
__device__ __forceinline__ void send_buffers(const CUtensorMap& out, const Tile& tile,
                                             const Element (&buffers)[kBuffers][kBoxRows][kBoxCols],
                                             RingCursor<kBuffers>& cursor, int count,
                                             CornerOf corner_of) {
  static_assert(kBuffers > 1, "one copy is always queued behind the one that is awaited");
  const cutlass::arch::ClusterBarrier* previous = nullptr;
  GD_KEEP_LOOP
  for (int i = 0; i < count; ++i, cursor.advance()) {
    const Corner corner = corner_of(i);
    const RowWindow<kBoxRows> window(tile.first_row + corner.row, tile.rows - corner.row);
    cursor.await_filled();
    cute::SM90_TMA_STORE_5D::copy(&out, buffers[cursor.slot()], corner.col, window.start,
                                  window.end, window.wrap, tile.batch);
    cute::tma_store_arrive();
    cute::tma_store_wait<1>();
    if (previous) previous->arrive();
    previous = &cursor.emptied();
  }
  cute::tma_store_wait<0>();
  previous->arrive();
}

template <class T, class Tiling, class Columns>
class StoreEpilogue {
  static constexpr int kOutputs = Columns::kOutputs;
  static constexpr int kUnitsAtOnce = 4 / kOutputs;
  static constexpr int kBoxRows = greater(Tiling::kStoreRows, kUnitsAtOnce* kRowUnit);
  static constexpr int kBoxCols = Tiling::kSlabCols / 2 * kOutputs;
  static_assert(kBoxRows % (kUnitsAtOnce * kRowUnit) == 0);
  using Window = RowWindow<kBoxRows>;
  using Terms = typename Bias<T, Tiling>::Terms;

 public:
  static constexpr bool kHasStorer = true;

  struct alignas(1024) Storage {
    T buffers[Tiling::kConsumers][Tiling::kStoreBuffers][kBoxRows][kBoxCols];
  };

  using Cursor = RingCursor<Tiling::kStoreBuffers>;

  StoreEpilogue(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : out_(Window::map(operands.out, shape.out, shape.batches(), shape.rows,
                         shape.n / 2 * kOutputs, kBoxCols)),
        bias_(shape, operands),
        row_weights_(operands),
        columns_(columns),
        type_(shape) {}

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&out_);
  }

  __device__ __forceinline__ Terms prefetch(const Tile& tile, Seat seat) const {
    row_weights_.prefetch(tile, seat);
    return bias_.fetch(tile, seat, columns_);
  }

  // The consumer's half.
  __device__ __forceinline__ void write(const Tile& tile, TileSums<Tiling>& sums, const Terms& bias,
                                        Seat seat, Storage& storage, Cursor& cursor) const {
    constexpr int kBoxUnits = kBoxRows / kRowUnit;
    const int rows = tile.rows;
    GD_UNROLL
    for (int top = 0; top < Tiling::kRows; top += kBoxRows) {
      if (top > 0 && top >= rows) break;
      const int first = top / kRowUnit;
      if constexpr (Columns::kActivates) row_weights_.apply(tile, seat, sums, first, kBoxUnits);
      bias_.add(bias, sums, first, kBoxUnits);
      if constexpr (!Columns::kActivates) row_weights_.apply(tile, seat, sums, first, kBoxUnits);
      GD_UNROLL
      for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
        cursor.await_emptied();
        GD_UNROLL
        for (int row = 0; row < lesser(kBoxRows, Tiling::kRows - top);
             row += kUnitsAtOnce * kRowUnit) {
          if (row > 0 && top + row >= rows) break;
          const int unit = (top + row) / kRowUnit;
          write_units(sums.unit(slab, unit), Tiling::kUnits - unit, seat,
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
    constexpr int kSlabs = Tiling::kSlabs;
    const int count = ceil_div(tile.rows, kBoxRows) * kSlabs;
    send_buffers(out_, tile, storage.buffers[consumer], cursor, count, [&](int i) {
      const int col = tile.first_col + (consumer * kSlabs + i % kSlabs) * kSlab;
      return Corner{i / kSlabs * kBoxRows, col / 2 * kOutputs};
    });
  }

 private:
  __device__ __forceinline__ void write_units(float* sums, int units, Seat seat,
                                              T (*rows)[kBoxCols]) const {
    if (Tiling::kSlabCols < kSlab && seat.warp * 16 >= Tiling::kSlabCols) return;
    const int block = seat.lane / 8, row = block / kOutputs * kRowUnit + seat.lane % 8;
    const int swizzled =
        (seat.warp * kOutputs + block % kOutputs) ^ (seat.lane % 8 * kBoxCols / kSlab);
    round_and_transpose(sums, units, columns_, type_, rows[row] + 8 * swizzled);
  }

  CUtensorMap out_;
  Bias<T, Tiling> bias_;
  RowWeights<T, Tiling, Columns> row_weights_;
  Columns columns_;
  ResultType<T> type_;
};

}  // namespace gemm_dispatch::hopper
