// A ring of slots in shared memory that one side fills and the other empties.
#pragma once

#include <cutlass/arch/barrier.h>

namespace gemm_dispatch::hopper {

template <int kSlots>
struct RingBarriers {
  cutlass::arch::ClusterTransactionBarrier filled[kSlots];
  cutlass::arch::ClusterBarrier emptied[kSlots];

  __device__ __forceinline__ void init(int writers, int readers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(writers);
      emptied[slot].init(readers);
    }
  }
};

// racecheck does not see that __syncwarp puts a warp's reads before one lane's arrival, and would
// report every stage of scales that is filled again. So in a build for it, all lanes free a stage.
#ifdef GEMM_DISPATCH_RACECHECK
constexpr int kFreeingLanes = 32;
#else
constexpr int kFreeingLanes = 1;
#endif

// One arrival for all of a warp's lanes.
__device__ __forceinline__ void arrive_as_warp(const cutlass::arch::ClusterBarrier& barrier,
                                               int lane) {
  __syncwarp();
  if (lane == 0) barrier.arrive();
}

// One arrival, once this thread's cp.async copies so far have landed.
__device__ __forceinline__ void arrive_when_copied(
    cutlass::arch::ClusterTransactionBarrier& barrier) {
  cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&barrier));
}

// One thread's place in a ring.
template <int kSlots>
class RingCursor {
 public:
  __device__ __forceinline__ explicit RingCursor(RingBarriers<kSlots>& barriers)
      : barriers_(barriers) {}

  // The same place in another ring.
  __device__ __forceinline__ RingCursor in(RingBarriers<kSlots>& barriers) const {
    RingCursor other(barriers);
    other.slot_ = slot_, other.lap_ = lap_;
    return other;
  }

  __device__ __forceinline__ int slot() const { return slot_; }
  __device__ __forceinline__ auto& filled() const { return barriers_.filled[slot_]; }
  __device__ __forceinline__ auto& emptied() const { return barriers_.emptied[slot_]; }
  __device__ __forceinline__ auto& previous_emptied() const {
    return barriers_.emptied[(slot_ == 0 ? kSlots : slot_) - 1];
  }

  __device__ __forceinline__ void await_filled() const { filled().wait(lap_); }
  // A new barrier reports the lap before the first as complete, so every slot starts out empty.
  __device__ __forceinline__ void await_emptied() const { emptied().wait(lap_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++slot_ == kSlots) slot_ = 0, lap_ ^= 1;
  }

 private:
  RingBarriers<kSlots>& barriers_;
  int slot_ = 0, lap_ = 0;
};

}  // namespace gemm_dispatch::hopper
