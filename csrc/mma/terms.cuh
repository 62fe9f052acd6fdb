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
  using X = typename Mainloop::X;
  static constexpr Format kFormat = Mainloop::kFormat;
  static constexpr bool kHasScale =
      kFormat == Format::kFp8 || kFormat == Format::kInt8 || kFormat == Format::kNvfp4;
  static_assert(greater(Tiling::kRows, Tiling::kCols) <= Tiling::kThreads);

 public:
  struct alignas(16) Table {
    RowTerms rows[Tiling::kRows];
    ColumnTerms cols[Tiling::kCols];
  };

  Terms() = default;

  // Routing weights multiply the inputs of a GEMM that activates, and the outputs of any other.
  __device__ __forceinline__ Terms(const Call& call, const Tile& tile, Seat<Tiling> seat,
                                   bool activates) {
    const int own = seat.thread;
    if (tile.is_end() || tile.is_tail) return;
    if (own < tile.rows) {
      if constexpr (sizeof(X) == 2) {
        row_.before = quant::kRest<X, kFormat>;
      } else if (kFormat != Format::kFp8Block && call.operands.x_scales) {
        row_.before = *call.x_scales(tile, own);
      }
      if (const float* weights = call.operands.routing.row_weights) {
        const float weight = weights[tile.first_row + own];
        row_ = activates ? RowTerms{row_.before * weight, 1} : RowTerms{row_.before, weight};
      }
    }
    if (own < lesser(call.shape.n - tile.first_col, Tiling::kCols)) {
      const int col = call.columns.source(tile.first_col + own);
      if constexpr (kHasScale) col_.scale = scale_of(call, tile.group, col);
      if (call.shape.has_bias) {
        col_.bias = load_as_float(call.operands.bias, call.shape.dtype,
                                  call.shape.bias.at(tile.group, 0, col));
      }
    }
  }

  __device__ __forceinline__ static float result(float sum, RowTerms row, ColumnTerms col) {
    // A scale is never fused with the bias, so that int8 gives the same bits on every backend.
    const float biased = kHasScale ? __fmul_rn(sum * row.before, col.scale) + col.bias
                                   : fmaf(sum, row.before, col.bias);
    return std::is_same_v<X, BFloat16> ? biased : biased * row.after;  // only fp16 has such weights
  }

  __device__ __forceinline__ void share(Table& table, Seat<Tiling> seat) const {
    if (seat.thread < Tiling::kRows) table.rows[seat.thread] = row_;
    if (seat.thread < Tiling::kCols) table.cols[seat.thread] = col_;
    __syncthreads();
  }

 private:
  __device__ __forceinline__ static float scale_of(const Call& call, int group, int col) {
    const Quantization& weights = call.shape.w_quantization;
    if constexpr (kFormat == Format::kNvfp4) {
      return static_cast<const float*>(call.operands.w_extra)[weights.extra.at(group, col, 0)];
    } else {
      if (!call.operands.w_scales) return 1;
      return quant::load_scale(call.operands.w_scales, weights.scales_dtype,
                               weights.scales.at(group, col, 0));
    }
  }

  RowTerms row_;
  ColumnTerms col_;
};

}  // namespace gemm_dispatch::mma
