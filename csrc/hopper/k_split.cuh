// Adds up the slices of K that the blocks of a cluster multiplied. Every block but the first leaves
// its sums in its own shared memory, and the first fetches them in rank order, so the result has
// the same bits every time.
#pragma once

#include "hopper/operands.cuh"

namespace gemm_dispatch::hopper {

template <class Tiling>
class KSplit {
 public:
  // One consumer's sums, by unit and thread.
  using Mailbox = float4[Tiling::kSlabs][Tiling::kUnits][kWarpgroup];

  __device__ __forceinline__ static void init(RingBarriers<1>& barriers, int ways) {
    barriers.init(greater(ways - 1, 1) * kWarpgroup, kWarpgroup);
  }

  __device__ __forceinline__ KSplit(RingBarriers<1>& barriers, void* mailbox, int ways, Seat seat)
      : barriers_(barriers), mailbox_(*static_cast<Mailbox*>(mailbox)), ways_(ways), seat_(seat) {}

  // Returns whether this block now holds the total.
  template <int kUnits>
  __device__ __forceinline__ bool reduce(Sums<Tiling, kUnits>& sums) {
    if (ways_ == 1) return true;
    if (seat_.rank == 0) {
      await(barriers_.filled[0], lap_);
      for (int rank = 1; rank < ways_; ++rank) {
        const auto* theirs = static_cast<Mailbox*>(__cluster_map_shared_rank(mailbox_, rank));
        for_each_unit(sums, [&](float* sum, int slab, int unit) {
          const float4 part = (*theirs)[slab][unit][seat_.thread()];
          sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        });
      }
      for (int rank = 1; rank < ways_; ++rank) signal(barriers_.emptied[0], rank);
    } else {
      await(barriers_.emptied[0], lap_ ^ 1);
      for_each_unit(sums, [&](float* sum, int slab, int unit) {
        mailbox_[slab][unit][seat_.thread()] = {sum[0], sum[1], sum[2], sum[3]};
      });
      signal(barriers_.filled[0], 0);
    }
    lap_ ^= 1;
    return seat_.rank == 0;
  }

 private:
  template <int kUnits, class Visit>
  __device__ __forceinline__ static void for_each_unit(Sums<Tiling, kUnits>& sums, Visit visit) {
    GD_UNROLL
    for (int i = 0; i < Tiling::kSlabs * kUnits; ++i) {
      visit(sums.unit(i / kUnits, i % kUnits), i / kUnits, i % kUnits);
    }
  }

  // CUTLASS's barriers order memory within a block only; these two order it across the cluster.
  // A fence confined to shared memory saves microseconds, but is newer than Hopper.
#if CUDART_VERSION >= 12080
#define GD_RELEASE "fence.release.sync_restrict::shared::cta.cluster;"
#define GD_ACQUIRE "fence.acquire.sync_restrict::shared::cluster.cluster;"
#else
#define GD_RELEASE "fence.acq_rel.cluster;"
#define GD_ACQUIRE GD_RELEASE
#endif
  __device__ __forceinline__ static void signal(const cutlass::arch::ClusterBarrier& barrier,
                                                int rank) {
    asm volatile(GD_RELEASE ::: "memory");
    barrier.arrive(rank);
  }

  __device__ __forceinline__ static void await(const cutlass::arch::ClusterBarrier& barrier,
                                               int lap) {
    barrier.wait(lap);
    asm volatile(GD_ACQUIRE ::: "memory");
  }
#undef GD_RELEASE
#undef GD_ACQUIRE

  RingBarriers<1>& barriers_;
  Mailbox& mailbox_;
  const int ways_;
  const Seat seat_;
  int lap_ = 0;
};

}  // namespace gemm_dispatch::hopper
