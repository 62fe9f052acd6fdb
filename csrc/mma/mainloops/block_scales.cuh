// The scales of fp8_block. A step is one block of K.
#pragma once

#include "mma/call.cuh"
#include "mma/chunks.cuh"
#include "quant/formats.h"
#include "quant/scales.cuh"

namespace gemm_dispatch::mma {

template <class Tiling>
class BlockScales {
  static_assert(Tiling::kDepth == quant::kFp8Block && Tiling::kRows <= Tiling::kThreads);

 public:
  struct Stage {
    float rows[Tiling::kRows];
  };

  __device__ __forceinline__ void seek(const Call& call, const Tile& tile, Seat<Tiling> seat) {
    seat_ = seat;
    row_ = seat.thread < tile.rows ? call.x_scales(tile, seat.thread) : nullptr;
  }

  __device__ __forceinline__ void begin(const Call& call, const Tile& tile) {
    GD_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      const int col = lesser(tile.first_col + seat_.col(0) + 2 * pair, call.shape.n - 1);
      const int block = call.columns.source(col) / quant::kFp8Block;
      pairs_[pair] = call.shape.w_quantization.scales.at(tile.group, block, 0);
    }
  }

  __device__ __forceinline__ void load(const Call& call, Stage& stage, int step,
                                       bool is_due) const {
    copy_async<sizeof(float)>(shared_address(stage.rows) + seat_.thread * sizeof(float),
                              row_ + step * call.shape.x_quantization.scales.col, sizeof(float),
                              is_due && row_);
  }

  __device__ __forceinline__ void settle(const Call&, Stage&) const {}

  __device__ __forceinline__ float of_row(const Stage& stage, int band, int row) const {
    return stage.rows[seat_.row(band, row)];
  }

  // Of one of the thread's pairs of columns. They may be under 4 bytes, which cp.async cannot copy,
  // and a row of them soon lies in L1.
  __device__ __forceinline__ float of_pair(const Call& call, int step, int pair) const {
    const Quantization& weights = call.shape.w_quantization;
    return quant::load_scale(call.operands.w_scales, weights.scales_dtype,
                             pairs_[pair] + step * weights.scales.col);
  }

 private:
  Seat<Tiling> seat_;
  const float* row_;
  int64_t pairs_[2];
};

}  // namespace gemm_dispatch::mma
