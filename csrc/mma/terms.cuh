// What turns a sum into a result: (sum * before * scale + bias) * after.
#pragma once

#include "mma/call.cuh"
#include "mma/seat.cuh"
#include "quant/scales.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::mma {

struct alignas(8) RowTerms {
  float before = 1, after = 1;
};

struct alignas(8) ColumnTerms {
  float scale = 1, bias = 0;
};

// A thread fetches one row's and one column's, and the block shares them.
template <class Mainloop>
class Terms {
  using Tiling = typename Mainloop::Tiling;
  static constexpr Format kFormat = Mainloop::kFormat;
  static_assert(greater(Tiling::kRows, Tiling::kCols) <= Tiling::kThreads);

 public:
  struct alignas(16) Table {
    RowTerms rows[Tiling::kRows];
    ColumnTerms cols[Tiling::kCols];
  };

  // Routing weights multiply the inputs of a GEMM that activates, and the outputs of any other.
  __device__ __forceinline__ Terms(const Call& call, const Tile& tile, Seat<Tiling> seat,
                                   bool activates) {
    const int own = seat.thread;
    if (tile.is_end() || tile.is_tail) return;
    if (own < tile.rows) {
      constexpr bool kHasRowScale =
          sizeof(typename Mainloop::X) == 1 && kFormat != Format::kFp8Block;
      if (kHasRowScale && call.operands.x_scales) row_.before = *call.x_scales(tile, own);
      if (const float* weights = call.operands.routing.row_weights) {
        const float weight = weights[tile.first_row + own];
        row_ = activates ? RowTerms{row_.before * weight, 1} : RowTerms{row_.before, weight};
      }
    }
    if (own < lesser(call.shape.n - tile.first_col, Tiling::kCols)) {
      const int col = call.columns.source(tile.first_col + own);
      col_.scale = scale_of(call, tile.group, col);
      if (call.shape.has_bias) {
        col_.bias = load_as_float(call.operands.bias, call.shape.dtype,
                                  call.shape.bias.at(tile.group, 0, col));
      }
    }
  }

  __device__ __forceinline__ void share(Table& table, Seat<Tiling> seat) const {
    if (seat.thread < Tiling::kRows) table.rows[seat.thread] = row_;
    if (seat.thread < Tiling::kCols) table.cols[seat.thread] = col_;
    __syncthreads();
  }

 private:
  __device__ __forceinline__ static float scale_of(const Call& call, int group, int col) {
    const Quantization& weights = call.shape.w_quantization;
    if constexpr (kFormat == Format::kFp8 || kFormat == Format::kInt8) {
      if (!call.operands.w_scales) return 1;
      return quant::load_scale(call.operands.w_scales, weights.scales_dtype,
                               weights.scales.at(group, col, 0));
    } else if constexpr (sizeof(typename Mainloop::X) == 1) {
      return 1;
    } else {
      constexpr float kRest = quant::kRest<typename Mainloop::X, kFormat>;
      if (kFormat != Format::kNvfp4) return kRest;
      return kRest *
             static_cast<const float*>(call.operands.w_extra)[weights.extra.at(group, col, 0)];
    }
  }

  RowTerms row_;
  ColumnTerms col_;
};

}  // namespace gemm_dispatch::mma
