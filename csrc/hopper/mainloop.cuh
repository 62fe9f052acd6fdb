// Multiplies a tile's stages on the tensor cores.
//
// Weights take wgmma's fixed 64-row side and rows of x its free side, so a group with 3 rows pays
// for 8, not for 64.
#pragma once

#include <utility>

#include "hopper/operands.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Tiling>
class WgmmaMainloop {
 public:
  __device__ __forceinline__ WgmmaMainloop(Stages& stages, RingBarriers<Tiling::kStages>& barriers,
                                           Cluster cluster, Seat seat)
      : cursor_(barriers),
        w_(describe<Stages::kWeightsMajor, WeightLayout>(
            stages.at[0].w[seat.consumer * Tiling::kSlabs][0])),
        x_(describe<Major::K, XLayout>(stages.at[0].x[0])),
        // Every block that multicasts into a stage must hear that it is free: a lane tells each.
        listener_(cluster.multicast > 1 ? seat.lane : seat.rank),
        tells_(seat.lane < cluster.multicast) {}

  template <int kUnits>
  __device__ __forceinline__ void accumulate(int steps, Sums<Tiling, kUnits>& sums) {
    loop(steps, sums, std::make_index_sequence<Sums<Tiling, kUnits>::kPerSlab>{});
  }

 private:
  using T = typename Stages::Element;
  using XLayout = typename Stages::XLayout;
  using WeightLayout = typename Stages::WeightLayout;
  static constexpr int kMmaDepth = 16;

  template <int kUnits, size_t... kSum>
  __device__ __forceinline__ void loop(int steps, Sums<Tiling, kUnits>& sums,
                                       std::index_sequence<kSum...>) {
    using Shape = cute::Shape<cute::Int<kSlab>, cute::Int<kUnits * kRowUnit>, cute::Int<kMmaDepth>>;
    using Mma =
        decltype(gmma::ss_op_selector<T, T, float, Shape, Stages::kWeightsMajor, Major::K>());

    // Keeps the compiler from moving its own uses of the sums in among the asynchronous ones.
    const auto pin_sums = [&] {
      GD_UNROLL
      for (auto& slab : sums.at) (cute::warpgroup_fence_operand(slab[kSum]), ...);
    };

    pin_sums();
    GD_KEEP_LOOP
    for (int step = 0; step < steps; ++step) {
      const int stage = cursor_.slot() * (sizeof(typename Stages::Stage) / sizeof(T));
      cursor_.await_filled();
      cute::warpgroup_arrive();
      GD_UNROLL
      for (int k = 0; k < Tiling::kDepth; k += kMmaDepth) {
        const int slice = k / kSlab;
        const int x = slice * Tiling::kRows * kSlab + depth_offset<XLayout>(k % kSlab);
        GD_UNROLL
        for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
          const int w = (slab * Stages::kSlices + slice) * Tiling::kSlabCols * kSlab +
                        depth_offset<WeightLayout>(k % kSlab);
          Mma::fma(moved(w_, stage + w), moved(x_, stage + x), sums.at[slab][kSum]...);
        }
      }
      cute::warpgroup_commit_batch();
      // The other consumer has the tensor cores meanwhile, and the stage is freed a step sooner.
      cute::warpgroup_wait<0>();
      cursor_.emptied().arrive(listener_, tells_);
      cursor_.advance();
    }
    pin_sums();
  }

  template <Major kMajor, class Layout>
  __device__ __forceinline__ static cute::GmmaDescriptor describe(T* operand) {
    const auto whole = cute::make_tensor(cute::make_smem_ptr(operand), Layout{});
    const auto one_mma = cute::make_shape(cute::size<0>(whole), cute::Int<kMmaDepth>{});
    return gmma::make_gmma_desc<kMajor>(cute::local_tile(whole, one_mma, cute::make_coord(0, 0)));
  }

  // Before swizzling, which wgmma applies itself.
  template <class Layout>
  __device__ __forceinline__ static constexpr int depth_offset(int k) {
    return Layout{}.layout_b()(0, k);
  }

  __device__ __forceinline__ static uint64_t moved(cute::GmmaDescriptor descriptor, int elements) {
    descriptor.reg32_[0] += unsigned(elements) / (16 / sizeof(T));
    return descriptor;
  }

  RingCursor<Tiling::kStages> cursor_;
  const cute::GmmaDescriptor w_, x_;
  const int listener_;
  const bool tells_;
};

}  // namespace gemm_dispatch::hopper
