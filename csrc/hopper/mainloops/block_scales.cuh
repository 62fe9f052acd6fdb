// Brings fp8_block's scales into the stages: one for each row of x, and each slab of weights.
#pragma once

#include "hopper/mainloops/float_scales.cuh"
#include "quant/formats.h"

namespace gemm_dispatch::hopper {

template <class Stages, class Columns>
class BlockScales : public FloatScales<Columns> {
  using Tiling = typename Stages::Tiling;
  static constexpr int kSlices = Stages::kSlices, kPasses = ceil_div(Tiling::kRows, 32);
  static_assert(Stages::kLine == quant::kFp8Block, "a slice is a block");

 public:
  struct Stage {
    RowScales<Tiling> x[kSlices];
    float2 w[kSlices][Stages::kWeightSlabs];  // they differ if one is a gate's, one an up's
  };

  // A lane's addresses, found once for a tile: one warp has little time to spare in a step.
  class Feed {
   public:
    __device__ __forceinline__ Feed(const BlockScales& scales, const Tile& tile, int lane)
        : scales_(scales), lane_(lane), block_(tile.first_step * kSlices) {
      const int col = lane / 2 % Stages::kWeightSlabs * kSlab + lane % 2 * 8;
      w_ = scales.template of_col<quant::kFp8Block>(tile, col) +
           (block_ + w_slice()) * scales.w_strides.col;
      GD_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        x_[pass] = scales.of_row(tile, lane + 32 * pass) + block_ * scales.x_strides.col;
      }
    }

    __device__ __forceinline__ void load(int, Stage& stage,
                                         cutlass::arch::ClusterTransactionBarrier& barrier) {
      if (w_slice() < kSlices) {
        float& to = reinterpret_cast<float*>(stage.w)[lane_];
        if (scales_.w_dtype == DType::kFloat32) {
          copy_scale(to, w_, exists(block_ + w_slice()));
        } else {  // a row's lie together, so most of these hit in L1
          to = exists(block_ + w_slice()) ? quant::load_scale(w_, scales_.w_dtype) : 0;
        }
      }
      w_ += kSlices * scales_.w_strides.col;
      GD_UNROLL
      for (int slice = 0; slice < kSlices; ++slice, ++block_) {
        GD_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          copy_scale((&stage.x[slice].of_row(lane_))[32 * pass], x_[pass], exists(block_));
          x_[pass] += scales_.x_strides.col;
        }
      }
      arrive_when_copied(barrier);
    }

   private:
    __device__ __forceinline__ int w_slice() const { return lane_ / 2 / Stages::kWeightSlabs; }
    __device__ __forceinline__ bool exists(int block) const {
      return kSlices == 1 || block < scales_.blocks_;
    }

    const BlockScales& scales_;
    const int lane_;
    int block_;
    const char* w_;
    const float* x_[kPasses];
  };

  BlockScales(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : FloatScales<Columns>(shape, operands, columns),
        blocks_(ceil_div(shape.k, quant::kFp8Block)) {}

 private:
  int blocks_;
};

template <class Stages, class Columns>
using Fp8Scales =
    std::conditional_t<Stages::kFormat == Format::kFp8Block, BlockScales<Stages, Columns>,
                       RowAndColumnScales<typename Stages::Tiling, Columns>>;

}  // namespace gemm_dispatch::hopper
