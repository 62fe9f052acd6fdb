// The routing weights, where the combine cannot apply them. A layer's first GEMM does if they
// multiply its input, and so before the bias. A float16 layer's second does after the bias, since
// an expert's output may overflow where its weighted term does not.
#pragma once

#include "hopper/operands.cuh"
#include "hopper/result_type.cuh"

namespace gemm_dispatch::hopper {

template <class T, class Tiling, class Columns>
class RowWeights {
  static constexpr bool kIsCompiled =
      std::is_same_v<T, cutlass::half_t> || std::is_same_v<T, EitherHalf> || Columns::kActivates;

 public:
  explicit RowWeights(const GemmOperands& operands) : weights_(operands.routing.row_weights) {}

  // Into L1, since the mainloop has no registers to spare.
  __device__ __forceinline__ void prefetch(const Tile& tile, Seat seat) const {
    if (!kIsCompiled || !weights_) return;
    const int row = lesser(seat.lane * kRowUnit, tile.rows - 1);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(weights_ + tile.first_row + row));
  }

  // To `count` of the units from `first` on. A tall tile has no registers for all its weights.
  __device__ __forceinline__ void apply(const Tile& tile, Seat seat, TileSums<Tiling>& sums,
                                        int first = 0, int count = Tiling::kUnits) const {
    if (!kIsCompiled || !weights_ || tile.is_tail) return;
    const int top = seat.lane % 4 * 2, rows = tile.rows - top;
    const float* weights = weights_ + tile.first_row + top;
    GD_UNROLL
    for (int i = 2 * first; i < 2 * lesser(first + count, Tiling::kUnits); ++i) {
      const int row = i / 2 * kRowUnit + i % 2;
      const float weight = row < rows ? weights[row] : 0;
      GD_UNROLL
      for (int j = 0; j < 2 * Tiling::kSlabs; ++j)
        sums.unit(j / 2, i / 2)[j % 2 * 2 + i % 2] *= weight;
    }
  }

  // The same in a wide tile.
  template <class Sums>
  __device__ __forceinline__ void apply_wide(const Tile& tile, Seat seat, Sums& sums) const {
    if (!kIsCompiled || !weights_ || tile.is_tail) return;
    const auto of = [&](int which) {
      return weights_[tile.first_row + lesser(seat.row(which), tile.rows - 1)];
    };
    const float first = of(0), second = of(1);
    GD_UNROLL
    for (int i = 0; i < 2 * Sums::kPerSlab; ++i)
      sums.at[i % 2][i / 2] *= i / 4 % 2 ? second : first;
  }

 private:
  const float* weights_;
};

}  // namespace gemm_dispatch::hopper
