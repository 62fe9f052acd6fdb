// int8 operands. All of K is summed exactly, in int32, and scales come with the last stage.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "hopper/mainloops/float_scales.cuh"
#include "hopper/mainloops/wgmma_mainloop.cuh"

namespace gemm_dispatch::hopper {

// Sums travel as the bits of floats, and for an int32 result, which has no scales, stay so.
template <class Stages, class Columns>
class Int8Mainloop {
  using Tiling = typename Stages::Tiling;
  static constexpr bool kIsScaled = !std::is_same_v<typename Stages::Result, int32_t>;

 public:
  using Scales = std::conditional_t<kIsScaled, RowAndColumnScales<Tiling, Columns>, NoScales>;
  static constexpr bool kHasPartialSums = false;  // added up as floats they would not be exact
  static constexpr bool kScalesLast = kIsScaled;

  __device__ __forceinline__ Int8Mainloop(StageReader<Stages> reader, const Scales&,
                                          const typename Scales::Stage* scales, Seat seat)
      : reader_(reader), scales_(scales), seat_(seat) {}

  template <int kUnits>
  __device__ __forceinline__ void accumulate(const Tile& tile, Sums<Tiling, kUnits>& sums) {
    const int steps = tile.steps;
    Sums<Tiling, kUnits, uint32_t> totals;
    memcpy(totals.at, sums.at, sizeof sums.at);
    pin(totals.at);
    GD_KEEP_LOOP
    for (int step = 0; step < steps; ++step) {
      if constexpr (Stages::kWeightsMajor == Major::K) {
        multiply_stage(reader_, totals);
      } else {
        multiply_transposed_stage(totals);
      }
      if (!kScalesLast || step + 1 < steps) reader_.release();
    }
    pin(totals.at);
    memcpy(sums.at, totals.at, sizeof sums.at);
  }

  __device__ __forceinline__ void scale_and_release(const Tile& tile, TileSums<Tiling>& sums) {
    scales_[reader_.slot()].template apply<int>(tile, seat_, sums);
    reader_.release_after(sums);
  }

 private:
  // ldmatrix transposes pairs of columns, two k to a lane, and two permutations part the pairs.
  template <class Totals>
  __device__ __forceinline__ void multiply_transposed_stage(Totals& totals) const {
    static_assert(Tiling::kSlabs == 1 && Tiling::kSlabCols == kSlab);
    constexpr int kMmas = Tiling::kDepth / 32, kVectorsPerLine = kSlab / 16;
    const int lane = seat_.lane,
              k = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
    reader_.await();
    const auto* vectors =
        reinterpret_cast<const cute::uint128_t*>(reader_.stage().w[seat_.consumer]);
    uint32_t w[kMmas][4];
    GD_UNROLL
    for (int i = 0; i < kMmas; ++i) {
      uint32_t pairs[4];
      cute::SM75_U16x8_LDSM_T::copy(
          vectors[(32 * i + k) * kVectorsPerLine + (seat_.warp ^ k / 2 % 4)], pairs[0], pairs[1],
          pairs[2], pairs[3]);
      GD_UNROLL
      for (int j = 0; j < 4; ++j) {
        w[i][j] = __byte_perm(pairs[j / 2 * 2], pairs[j / 2 * 2 + 1], j % 2 ? 0x7531 : 0x6420);
      }
    }
    pin(w);
    cute::warpgroup_arrive();
    GD_UNROLL
    for (int i = 0; i < kMmas; ++i) reader_.multiply(w[i], 32 * i, totals.at[0]);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
  }

  StageReader<Stages> reader_;
  const typename Scales::Stage* const scales_;
  const Seat seat_;
};

}  // namespace gemm_dispatch::hopper
