// Multiplies a tile's stages on the tensor cores, when both operands are plain.
#pragma once

#include "hopper/mainloops/stage_reader.cuh"

namespace gemm_dispatch::hopper {

// Each mainloop names the scales that its stages need. The loader makes a Feed for each tile, and
// has it load at each step: in one thread or, if `kLanes` says so, in all of its warp's.
struct NoScales {
  static constexpr int kLanes = 0;

  struct Stage {};

  struct Feed {
    __device__ __forceinline__ Feed(const NoScales&, const Tile&, int) {}
    __device__ __forceinline__ void load(int, Stage&,
                                         cutlass::arch::ClusterTransactionBarrier&) const {}
  };

  template <class... Unused>
  NoScales(const Unused&...) {}

  __device__ __forceinline__ void prefetch_descriptors() const {}
};

// Waits for a stage, and adds all of it to `sums`.
template <class Stages, class Sums>
__device__ __forceinline__ void multiply_stage(const StageReader<Stages>& reader, Sums& sums) {
  using Tiling = typename Stages::Tiling;
  reader.await();
  cute::warpgroup_arrive();
  GD_UNROLL
  for (int k = 0; k < Tiling::kDepth; k += StageReader<Stages>::kMmaDepth) {
    GD_UNROLL
    for (int slab = 0; slab < Tiling::kSlabs; ++slab) reader.multiply(slab, k, sums.at[slab]);
  }
  cute::warpgroup_commit_batch();
  // The other consumer has the tensor cores meanwhile, and the stage is freed a step sooner.
  cute::warpgroup_wait<0>();
}

template <class Stages>
class WgmmaMainloop {
 public:
  using Scales = NoScales;
  static constexpr bool kHasPartialSums = true;  // which may be added to another block's
  static constexpr bool kScalesLast = false;     // with scales from a last stage that it keeps

  __device__ __forceinline__ WgmmaMainloop(StageReader<Stages> reader, const Scales&,
                                           const Scales::Stage*, Seat)
      : reader_(reader) {}

  template <class Sums>
  __device__ __forceinline__ void accumulate(const Tile& tile, Sums& sums) {
    const int steps = tile.steps;
    pin(sums.at);
    GD_KEEP_LOOP
    for (int step = 0; step < steps; ++step) {
      multiply_stage(reader_, sums);
      reader_.release();
    }
    pin(sums.at);
  }

 private:
  StageReader<Stages> reader_;
};

}  // namespace gemm_dispatch::hopper
