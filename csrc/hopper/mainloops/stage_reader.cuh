// A consumer's place in the stages, and the wgmmas that read them.
//
// Weights take wgmma's fixed 64-row side and rows of x its free side, so a group with 3 rows pays
// for 8, not for 64. A wide tile has them the other way round.
#pragma once

#include <utility>

#include "hopper/operands.cuh"

namespace gemm_dispatch::hopper {

// Keeps the compiler from moving its own uses of registers in among the asynchronous ones.
template <class Register, int kCount>
__device__ __forceinline__ void pin(Register (&registers)[kCount]) {
  GD_UNROLL
  for (auto& held : registers) {
    if constexpr (std::is_array_v<Register>) {
      pin(held);
    } else {
      cute::warpgroup_fence_operand(held);
    }
  }
}

template <class Stages>
class StageReader {
  using Tiling = typename Stages::Tiling;
  using X = typename Stages::X;

 public:
  static constexpr int kMmaDepth = 32 / sizeof(X);

  __device__ __forceinline__ StageReader(Stages& stages, RingBarriers<Tiling::kStages>& barriers,
                                         Cluster cluster, Seat seat, bool is_gathered)
      : stages_(stages),
        cursor_(barriers),
        w_(describe<Stages::kMmaMajor, WeightLayout>(
            stages.at[0].w[kIsWide ? 0 : seat.consumer * Tiling::kSlabs][0])),
        x_(describe<Major::K, XLayout>(stages.at[0].x[0] +
                                       kIsWide * seat.consumer * kSlab * kLine)),
        // Every block that multicasts into a stage must hear that it is free: a lane tells each.
        listener_(cluster.multicast > 1 ? seat.lane : seat.rank),
        tells_(seat.lane < cluster.multicast),
        is_gathered_(is_gathered) {}

  __device__ __forceinline__ int slot() const { return cursor_.slot(); }
  __device__ __forceinline__ const auto& stage() const { return stages_.at[slot()]; }

  __device__ __forceinline__ void await() const {
    cursor_.await_filled();
    // wgmma reads through the async proxy, and unlike TMA a thread's cp.async does not write there.
    if (is_gathered_) cutlass::arch::fence_view_async_shared();
  }

  __device__ __forceinline__ void release() {
    tell(cursor_.emptied());
    cursor_.advance();
  }

  // For a mainloop whose wgmmas still read one stage while it begins the next.
  __device__ __forceinline__ void advance() { cursor_.advance(); }
  __device__ __forceinline__ void release_previous() const { tell(cursor_.previous_emptied()); }

  // For a tile's last stage, once its scales have been applied.
  template <class Sums>
  __device__ __forceinline__ void release_after(Sums& scaled) {
    pin(scaled.at);  // or the scales would wait in registers for the epilogue
    __syncwarp();
    release();
  }

  // Where in the stage the 16 bytes lie that hold one pack of one column of a 4-bit slab.
  __device__ __forceinline__ const cute::uint128_t& pack_at(int slab, int col, int pack) const {
    constexpr int kPacks = Tiling::kDepth / quant::kPack;
    const auto* packs = reinterpret_cast<const cute::uint128_t*>(stage().w[slab][0]);
    return packs[col * kPacks + (pack ^ col % 8 * kPacks / 8)];
  }

  // The same for a lane's two words of a bf12 slab's plane, which counts on from bale to bale.
  __device__ __forceinline__ const uint2& words_at(int slab, int col, int plane, int lane) const {
    constexpr int kBytes = Stages::kWeightLine;
    const int first = plane * quant::kPlaneBytes, byte = first % kBytes + lane % 4 * sizeof(uint2);
    const uint8_t* line = stage().w[slab][first / kBytes] + col * kBytes;
    return *reinterpret_cast<const uint2*>(line + (byte ^ Stages::kSwizzlesWeights * col % 8 * 16));
  }

  // Starts one wgmma on the stage from `k` on, which adds to a slab's sums or replaces them.
  template <class Sum, int kSums>
  __device__ __forceinline__ void multiply(int slab, int k, Sum (&sums)[kSums],
                                           bool adds = true) const {
    using Mma = typename MmaOf<kSums>::FromMemory;
    constexpr int kCols = kIsWide ? Tiling::kCols / 2 : Tiling::kSlabCols;
    const uint64_t w = moved(w_, (slab * Stages::kSlices + k / kLine) * kCols * kLine +
                                     depth_offset<WeightLayout>(k % kLine));
    start<Mma>(sums, adds, std::make_index_sequence<kSums>{}, kIsWide ? x_at(k) : w,
               kIsWide ? w : x_at(k));
  }

  // The same with weights from registers, which must be left alone until it is done.
  template <class Sum, int kSums>
  __device__ __forceinline__ void multiply(const uint32_t (&w)[4], int k, Sum (&sums)[kSums],
                                           bool adds = true) const {
    using Mma = typename MmaOf<kSums>::FromRegisters;
    start<Mma>(sums, adds, std::make_index_sequence<kSums>{}, w[0], w[1], w[2], w[3], x_at(k));
  }

 private:
  using XLayout = typename Stages::XLayout;
  using WeightLayout = typename Stages::WeightLayout;
  static constexpr int kLine = Stages::kLine;
  static constexpr bool kIsWide = Tiling::kIsWide;

  __device__ __forceinline__ void tell(const cutlass::arch::ClusterBarrier& emptied) const {
    if constexpr (kFreeingLanes == 1) {
      emptied.arrive(listener_, tells_);
    } else {
      for (int lane = 0; lane < 2; ++lane)
        emptied.arrive(__shfl_sync(~0u, listener_, lane), __shfl_sync(~0u, tells_, lane));
    }
  }

  template <int kSums>
  using MmaOf = Wgmma<X, kSums / kSumsPerUnit * kRowUnit, Stages::kMmaMajor>;

  template <class Mma, class Sum, size_t... kSum, class... Inputs>
  __device__ __forceinline__ static void start(Sum* sums, bool adds, std::index_sequence<kSum...>,
                                               Inputs... inputs) {
    Mma::fma(inputs..., sums[kSum]..., adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }

  template <Major kMajor, class Layout>
  __device__ __forceinline__ static cute::GmmaDescriptor describe(void* operand) {
    const auto whole = cute::make_tensor(cute::make_smem_ptr(static_cast<X*>(operand)), Layout{});
    const auto one_mma = cute::make_shape(cute::size<0>(whole), cute::Int<kMmaDepth>{});
    return gmma::make_gmma_desc<kMajor>(cute::local_tile(whole, one_mma, cute::make_coord(0, 0)));
  }

  // Before swizzling, which wgmma applies itself.
  template <class Layout>
  __device__ __forceinline__ static constexpr int depth_offset(int k) {
    return Layout{}.layout_b()(0, k);
  }

  __device__ __forceinline__ uint64_t x_at(int k) const {
    return moved(x_, k / kLine * Tiling::kRows * kLine + depth_offset<XLayout>(k % kLine));
  }

  // To the current stage, and `elements` into it.
  __device__ __forceinline__ uint64_t moved(cute::GmmaDescriptor descriptor, int elements) const {
    descriptor.reg32_[0] +=
        slot() * (sizeof(typename Stages::Stage) / 16) + elements * sizeof(X) / 16;
    return descriptor;
  }

  const Stages& stages_;
  RingCursor<Tiling::kStages> cursor_;
  const cute::GmmaDescriptor w_, x_;
  const int listener_;
  const bool tells_, is_gathered_;
};

}  // namespace gemm_dispatch::hopper
