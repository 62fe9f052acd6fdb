// e4m3 operands in large groups. Rows of x take wgmma's 64-row side and a block of 128 columns its
// other, so a thread needs four scales for a stage, where Fp8Mainloop's needs one for every row.
// The price is that rows come in 64s:
//
//                 slab 0      slab 1
//   consumer 0  | 64 x 128  | 64 x 128  |
//   consumer 1  | 64 x 128  | 64 x 128  |
#pragma once

#include "hopper/mainloops/block_scales.cuh"
#include "hopper/mainloops/stage_reader.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Columns>
class WideFp8Mainloop {
  using Tiling = typename Stages::Tiling;
  static constexpr int kBlock = quant::kFp8Block;
  static constexpr bool kIsByBlock = Stages::kFormat == Format::kFp8Block;
  static_assert(Tiling::kRows == 2 * kSlab && Tiling::kCols == 2 * kBlock &&
                Tiling::kDepth == kBlock);

 public:
  using Scales = Fp8Scales<Stages, Columns>;
  static constexpr bool kHasPartialSums = false, kScalesLast = false;

  __device__ __forceinline__ WideFp8Mainloop(StageReader<Stages> reader, const Scales&,
                                             typename Scales::Stage* scales, Seat seat)
      : reader_(reader), scales_(scales), seat_(seat) {}

  template <class Sums>
  __device__ __forceinline__ void accumulate(const Tile& tile, Sums& sums) {
    const int steps = tile.steps;
    if (seat_.consumer * kSlab >= tile.rows) return skip(steps);
    float partial[Sums::kPerSlab], factors[2][2] = {{1, 1}, {1, 1}};
    GD_KEEP_LOOP
    for (int step = 0; step < steps; ++step) {
      reader_.await();
      GD_UNROLL
      for (int slab = 0; slab < 2; ++slab) {
        pin(partial);
        cute::warpgroup_arrive();
        GD_UNROLL
        for (int k = 0; k < kBlock; k += StageReader<Stages>::kMmaDepth) {
          reader_.multiply(slab, k, partial, k > 0);
        }
        cute::warpgroup_commit_batch();
        if constexpr (kIsByBlock) {
          if (slab == 0) read(factors);
        }
        cute::warpgroup_wait<0>();
        pin(partial);
        if (slab == 1 && (kIsByBlock || step + 1 < steps)) reader_.release();
        GD_UNROLL
        for (int i = 0; i < Sums::kPerSlab; ++i)
          sums.at[slab][i] += partial[i] * factors[slab][i / 2 % 2];
      }
    }
    if constexpr (!kIsByBlock) {
      if (steps > 0) scale_and_release(sums);
    }
  }

 private:
  template <class Sums>
  __device__ __forceinline__ void scale_and_release(Sums& sums) {
    auto& stage = scales_[reader_.slot()];
    const float rows[] = {stage.x.of_row(seat_.row(0)), stage.x.of_row(seat_.row(1))};
    GD_UNROLL
    for (int col = 0; col < Tiling::kCols; col += 8) {
      const float* cols = stage.w + col + seat_.lane % 4 * 2;
      float* unit = sums.unit(col / kBlock, col % kBlock / 8);
      GD_UNROLL
      for (int i = 0; i < kSumsPerUnit; ++i) unit[i] = unit[i] * rows[i / 2] * cols[i % 2];
    }
    reader_.release_after(sums);
  }

  // While the tensor cores are at work.
  __device__ __forceinline__ void read(float (&factors)[2][2]) const {
    __syncwarp();  // or ptxas moves the reads in among the wgmmas, which then wait for them
    auto& stage = scales_[reader_.slot()];
    GD_UNROLL
    for (int i = 0; i < 4; ++i) {
      factors[i / 2][i % 2] =
          stage.x[0].of_row(seat_.row(i % 2)) * stage.w[0][i / 2 * kBlock / kSlab].x;
    }
    pin(factors);
    __syncwarp();  // before the stage is released
  }

  __device__ __forceinline__ void skip(int steps) {
    GD_KEEP_LOOP
    for (; steps > 0; --steps) {
      reader_.await();
      __syncwarp();
      reader_.release();
    }
  }

  StageReader<Stages> reader_;
  typename Scales::Stage* const scales_;
  const Seat seat_;
};

}  // namespace gemm_dispatch::hopper
