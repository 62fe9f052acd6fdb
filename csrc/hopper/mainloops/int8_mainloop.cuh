// int8 operands. All of K is summed exactly, in int32, and scales come with the last stage.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "hopper/mainloops/float_scales.cuh"
#include "hopper/mainloops/wgmma_mainloop.cuh"

namespace gemm_dispatch::hopper {

// An int32 result has no scales, and travels on as the bits of a float.
template <class Stages, class Columns>
class Int8Mainloop {
  using Tiling = typename Stages::Tiling;
  static constexpr bool kIsScaled = !std::is_same_v<typename Stages::Result, int32_t>;

 public:
  using Scales = std::conditional_t<kIsScaled, RowAndColumnScales<Tiling, Columns>, NoScales>;
  static constexpr bool kHasPartialSums = false;  // added up as floats they would not be exact

  __device__ __forceinline__ Int8Mainloop(StageReader<Stages> reader, const Scales&,
                                          const typename Scales::Stage* scales, Seat seat)
      : reader_(reader), scales_(scales), seat_(seat) {}

  template <int kUnits>
  __device__ __forceinline__ void accumulate(const Tile& tile, Sums<Tiling, kUnits>& sums) {
    int steps = tile.steps;
    if (steps == 0) return;
    Sums<Tiling, kUnits, uint32_t> totals;
    pin(totals.at);
    GD_KEEP_LOOP
    for (;; reader_.release()) {
      if constexpr (Stages::kWeightsMajor == Major::K) {
        multiply_stage(reader_, totals);
      } else {
        multiply_transposed_stage(totals);
      }
      if (--steps == 0) break;
    }
    pin(totals.at);

    GD_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      GD_UNROLL
      for (int i = 0; i < Tiling::kSlabs * kSumsPerUnit; ++i) {
        const int slab = i / kSumsPerUnit, j = i % kSumsPerUnit;
        sums.unit(slab, unit)[j] = scaled(totals.unit(slab, unit)[j], slab, unit, j);
      }
    }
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

  __device__ __forceinline__ float scaled(int total, int slab, int unit, int j) const {
    if constexpr (kIsScaled) {
      return scales_[reader_.slot()].scaled(float(total), seat_, slab, unit, j);
    } else {
      return __int_as_float(total);
    }
  }

  StageReader<Stages> reader_;
  const typename Scales::Stage* const scales_;
  const Seat seat_;
};

}  // namespace gemm_dispatch::hopper
