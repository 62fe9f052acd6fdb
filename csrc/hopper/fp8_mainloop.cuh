// fp8_block operands. The tensor cores sum one block of K at a time, and the consumer scales that
// and adds it to its fp32 sums while the other consumer has the tensor cores.
#pragma once

#include "hopper/float_scales.cuh"
#include "hopper/stage_reader.cuh"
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
        copy_scale(reinterpret_cast<float*>(stage.w)[lane_], w_, exists(block_ + w_slice()));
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
    const float *w_, *x_[kPasses];
  };

  BlockScales(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : FloatScales<Columns>(shape, operands, columns),
        blocks_(ceil_div(shape.k, quant::kFp8Block)) {}

 private:
  int blocks_;
};

template <class Stages, class Columns>
class Fp8Mainloop {
  using Tiling = typename Stages::Tiling;

 public:
  using Scales = BlockScales<Stages, Columns>;
  static constexpr bool kHasPartialSums = true;

  __device__ __forceinline__ Fp8Mainloop(StageReader<Stages> reader, const Scales&,
                                         const typename Scales::Stage* scales, Seat seat)
      : reader_(reader), scales_(scales), seat_(seat) {}

  template <int kUnits>
  __device__ __forceinline__ void accumulate(int steps, Sums<Tiling, kUnits>& sums) {
    // A piece is one slab of one block. Narrow ones all go at once, to share a wait.
    constexpr int kPieces = Stages::kSlices * Tiling::kSlabs, kPerPiece = kUnits * kSumsPerUnit;
    constexpr int kAtOnce = kPieces * kPerPiece <= 64 ? kPieces : 1;
    float partial[kAtOnce][kPerPiece];

    GD_KEEP_LOOP
    for (int step = 0; step < steps; ++step) {
      reader_.await();
      GD_UNROLL
      for (int first = 0; first < kPieces; first += kAtOnce) {
        pin(partial);
        cute::warpgroup_arrive();
        GD_UNROLL
        for (int k = 0; k < quant::kFp8Block; k += StageReader<Stages>::kMmaDepth) {
          GD_UNROLL
          for (int piece = first; piece < first + kAtOnce; ++piece) {
            reader_.multiply(piece % Tiling::kSlabs, piece / Tiling::kSlabs * quant::kFp8Block + k,
                             partial[piece - first], k > 0);
          }
        }
        cute::warpgroup_commit_batch();
        promote<kUnits>(first, partial, sums);
      }
      __syncwarp();
      reader_.release();
    }
  }

 private:
  // Of one unit, by column and row.
  struct Factors {
    float at[2][2];
  };

  template <int kUnits, int kAtOnce, int kPerPiece>
  __device__ __forceinline__ void promote(int first, float (&partial)[kAtOnce][kPerPiece],
                                          Sums<Tiling, kUnits>& sums) const {
    // As many factors as the registers hold are made while the tensor cores are still at work.
    constexpr int kSpare = kBudget - (Tiling::kSlabs + kAtOnce) * kPerPiece;
    constexpr int kEarly = lesser(greater(kSpare / kFactorsPerUnit, 2), kAtOnce * kUnits);
    const auto& scales = scales_[reader_.slot()];
    float2 w[kAtOnce];
    GD_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int slab = seat_.consumer * Tiling::kSlabs + (first + i) % Tiling::kSlabs;
      w[i] = scales.w[(first + i) / Tiling::kSlabs][slab];
    }
    const auto factors_of = [&](int i) {
      const float2 x = scales.x[(first + i / kUnits) / Tiling::kSlabs].of_unit(i % kUnits, seat_);
      const float near = w[i / kUnits].x, far = Columns::kRegrouped ? w[i / kUnits].y : near;
      return Factors{{{x.x * near, x.y * near}, {x.x * far, x.y * far}}};
    };
    Factors early[kEarly];
    GD_UNROLL
    for (int i = 0; i < kEarly; ++i) {
      early[i] = factors_of(i);
      pin(early[i].at[0]);
      if constexpr (Columns::kRegrouped) pin(early[i].at[1]);
    }

    cute::warpgroup_wait<0>();
    pin(partial);
    GD_UNROLL
    for (int i = 0; i < kAtOnce * kUnits; ++i) {
      const Factors factors = i < kEarly ? early[i] : factors_of(i);
      const float* from = partial[i / kUnits] + i % kUnits * kSumsPerUnit;
      float* to = sums.unit((first + i / kUnits) % Tiling::kSlabs, i % kUnits);
      GD_UNROLL
      for (int j = 0; j < kSumsPerUnit; ++j) {
        to[j] += from[j] * factors.at[Columns::kRegrouped ? j / 2 : 0][j % 2];
      }
    }
  }

  static constexpr int kFactorsPerUnit = Columns::kRegrouped ? 4 : 2;
  static constexpr int kBudget = Columns::kRegrouped ? 184 : 200;  // registers, less addresses

  StageReader<Stages> reader_;
  const typename Scales::Stage* const scales_;
  const Seat seat_;
};

}  // namespace gemm_dispatch::hopper
