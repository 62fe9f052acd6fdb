// Each thread stores its own sums. That is slower than TMA, but it takes 32-bit results, which
// stmatrix cannot transpose, and columns in any order.
#pragma once

#include "hopper/columns.cuh"
#include "hopper/row_weights.cuh"

namespace gemm_dispatch::hopper {

template <class T, class Tiling, class Columns>
class DirectEpilogue {
  using Terms = typename Bias<T, Tiling>::Terms;

 public:
  static constexpr bool kHasStorer = false;

  struct Storage {};

  DirectEpilogue(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : bias_(shape, operands),
        row_weights_(operands),
        columns_(columns),
        out_(static_cast<T*>(operands.out)),
        strides_(shape.out),
        n_(shape.n) {}

  __device__ __forceinline__ void prefetch_descriptors() const {}

  __device__ __forceinline__ Terms prefetch(const Tile& tile, Seat seat) const {
    row_weights_.prefetch(tile, seat);
    return kIsInteger ? Terms{} : bias_.fetch(tile, seat, columns_);
  }

  template <class Cursor>
  __device__ __forceinline__ void write(const Tile& tile, TileSums<Tiling>& sums, const Terms& bias,
                                        Seat seat, Storage&, Cursor&) const {
    if (Tiling::kSlabCols < kSlab && seat.warp * 16 >= Tiling::kSlabCols) return;
    if constexpr (!kIsInteger) bias_.add(bias, sums);
    row_weights_.apply(tile, seat, sums);
    const int first_row = seat.lane % 4 * 2, rows = tile.rows - first_row;
    const int first_col = columns_.source(tile.first_col + seat.col<Tiling>(0, 0));
    T* out = out_ + strides_.at(tile.batch, tile.first_row + first_row, first_col);
    GD_UNROLL
    for (int i = 0; i < 2 * Tiling::kUnits; ++i) {
      const int row = i / 2 * kRowUnit + i % 2;
      if (row % Tiling::kRowStep == 0 && row >= tile.rows) break;
      GD_UNROLL
      for (int j = 0; j < 2 * Tiling::kSlabs; ++j) {
        const int col = j / 2 * kSlab + columns_.source(j % 2 * 8);
        if (row >= rows || first_col + col >= n_) continue;
        out[row * strides_.row + col] = finished(sums.unit(j / 2, i / 2)[j % 2 * 2 + i % 2]);
      }
    }
  }

 private:
  static constexpr bool kIsInteger = std::is_same_v<T, int32_t>;

  __device__ __forceinline__ static T finished(float sum) {
    if constexpr (kIsInteger) {
      return __float_as_int(sum);
    } else {
      return T(sum);
    }
  }

  Bias<T, Tiling> bias_;
  RowWeights<T, Tiling, Columns> row_weights_;
  Columns columns_;
  T* out_;
  Strides strides_;
  int n_;
};

}  // namespace gemm_dispatch::hopper
