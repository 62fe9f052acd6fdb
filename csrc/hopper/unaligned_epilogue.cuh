// For an output whose rows TMA cannot store. The consumers leave the tile in shared memory, and
// then each warp copies whole rows, in the widest pieces that their alignment allows.
#pragma once

#include "hopper/epilogue.cuh"
#include "hopper/tensor_map.h"

namespace gemm_dispatch::hopper {

template <class T, class Tiling>
class UnalignedEpilogue {
  static constexpr int kWarps = 4 * Tiling::kConsumers;
  static_assert(Tiling::kSlabs == 1 && Tiling::kRowStep % (2 * kRowUnit) == 0);
  using Terms = typename Bias<T, Tiling>::Terms;

 public:
  static constexpr bool kHasStorer = false;

  struct Storage {
    uint4 rows[Tiling::kRows][Tiling::kCols / 8 + 1];  // one more spreads a column over the banks
  };

  UnalignedEpilogue(const GemmShape& shape, const GemmOperands& operands, PlainColumns)
      : bias_(shape, operands),
        row_weights_(operands),
        type_(shape),
        out_(static_cast<T*>(operands.out)),
        strides_(shape.out),
        n_(shape.n),
        alignment_(alignment_of(operands.out, shape.out.group, shape.out.row | shape.n)) {}

  __device__ __forceinline__ void prefetch_descriptors() const {}

  __device__ __forceinline__ Terms prefetch(const Tile& tile, Seat seat) const {
    row_weights_.prefetch(tile, seat);
    return bias_.fetch(tile, seat, PlainColumns{});
  }

  template <class Cursor>
  __device__ __forceinline__ void write(const Tile& tile, TileSums<Tiling>& sums, const Terms& bias,
                                        Seat seat, Storage& storage, Cursor&) const {
    bias_.add(bias, sums);
    row_weights_.apply(tile, seat, sums);
    sync_consumers<Tiling>();  // the last tile has been read
    const int block = seat.lane / 8, vector = (seat.consumer * 4 + seat.warp) * 2 + block % 2;
    GD_UNROLL
    for (int unit = 0; unit < Tiling::kUnits; unit += 2) {
      const int row = (unit + block / 2) * kRowUnit + seat.lane % 8;
      round_and_transpose(sums.unit(0, unit), 2, PlainColumns{}, type_, &storage.rows[row][vector]);
    }
    sync_consumers<Tiling>();
    if (alignment_ >= 8) {
      copy_rows<uint2>(tile, seat, storage);
    } else if (alignment_ == 4) {
      copy_rows<uint32_t>(tile, seat, storage);
    } else {
      copy_rows<uint16_t>(tile, seat, storage);
    }
  }

 private:
  template <class Piece>
  __device__ __forceinline__ void copy_rows(const Tile& tile, Seat seat,
                                            const Storage& storage) const {
    constexpr int kPieceCols = sizeof(Piece) / sizeof(T);
    const int pieces = (n_ - tile.first_col) / kPieceCols, top = seat.consumer * 4 + seat.warp;
    T* out = out_ + strides_.at(tile.batch, tile.first_row + top, tile.first_col);
#pragma unroll 4
    for (int row = top; row < tile.rows; row += kWarps, out += kWarps * strides_.row) {
      GD_UNROLL
      for (int first = 0; first < Tiling::kCols / kPieceCols; first += 32) {
        const Piece piece = reinterpret_cast<const Piece*>(storage.rows[row])[first + seat.lane];
        if (first + seat.lane < pieces) reinterpret_cast<Piece*>(out)[first + seat.lane] = piece;
      }
    }
  }

  Bias<T, Tiling> bias_;
  RowWeights<T, Tiling, PlainColumns> row_weights_;
  ResultType<T> type_;
  T* out_;
  Strides strides_;
  int n_, alignment_;
};

}  // namespace gemm_dispatch::hopper
