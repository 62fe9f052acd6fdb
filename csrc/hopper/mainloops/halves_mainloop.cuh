// A w13 stored [K, N] with its gates and its ups in halves. TMA cannot deal so few as 8 columns to
// a warp, so a stage holds boxes of gates and of ups in turn. Each warp picks 8 gates and their ups
// out of those with ldmatrix, and the tensor cores read them from its registers.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "hopper/mainloops/wgmma_mainloop.cuh"
#include "hopper/weights.cuh"

namespace gemm_dispatch::hopper {

template <class Stages>
class HalvesMainloop {
  using Tiling = typename Stages::Tiling;
  static constexpr int kBoxCols = kHalvedBoxCols<Tiling>, kVectorsPerLine = kBoxCols / 8;
  // wgmma reads one batch while the next is picked. Two slabs of sums leave few registers for that.
  static constexpr int kMmas = Tiling::kSlabs == 1 ? 4 : 1, kBatchDepth = 16 * kMmas;

 public:
  using Scales = NoScales;
  static constexpr bool kHasPartialSums = true, kScalesLast = false;

  __device__ __forceinline__ HalvesMainloop(StageReader<Stages> reader, const Scales&,
                                            const Scales::Stage*, Seat seat)
      : reader_(reader), seat_(seat) {}

  template <class Sums>
  __device__ __forceinline__ void accumulate(const Tile& tile, Sums& sums) {
    const int steps = tile.steps;
    pin(sums.at);
    GD_KEEP_LOOP
    for (int step = 0; step < steps; ++step) {
      reader_.await();
      GD_UNROLL
      for (int batch = 0; batch < Tiling::kDepth / kBatchDepth * Tiling::kSlabs; ++batch) {
        const int slab = batch % Tiling::kSlabs, k = batch / Tiling::kSlabs * kBatchDepth;
        uint32_t w[kMmas][4];
        GD_UNROLL
        for (int i = 0; i < kMmas; ++i) read(slab, k + 16 * i, w[i]);
        pin(w);
        cute::warpgroup_arrive();
        GD_UNROLL
        for (int i = 0; i < kMmas; ++i) reader_.multiply(w[i], k + 16 * i, sums.at[slab]);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
      }
      cute::warpgroup_wait<0>();
      reader_.release();
    }
    pin(sums.at);
  }

 private:
  // One instruction's weights: gates, ups, and the same again 8 k further on.
  __device__ __forceinline__ void read(int slab, int k, uint32_t (&w)[4]) const {
    const int vector = (seat_.consumer * Tiling::kSlabs + slab) * 4 + seat_.warp;
    const int box = vector / kVectorsPerLine * 2 + seat_.lane / 8 % 2;
    const int line = box * Tiling::kDepth + k + seat_.lane / 16 * 8 + seat_.lane % 8;
    const int swizzle = seat_.lane % 8 * kVectorsPerLine / 8;
    const auto* lines =
        reinterpret_cast<const cute::uint128_t(*)[kVectorsPerLine]>(&reader_.stage());
    cute::SM75_U16x8_LDSM_T::copy(lines[line][vector % kVectorsPerLine ^ swizzle], w[0], w[1], w[2],
                                  w[3]);
  }

  StageReader<Stages> reader_;
  const Seat seat_;
};

// For plain weights.
template <class Stages, class Columns>
using PlainMainloop = std::conditional_t<kLiesInHalves<Stages, Columns>, HalvesMainloop<Stages>,
                                         WgmmaMainloop<Stages>>;

}  // namespace gemm_dispatch::hopper
