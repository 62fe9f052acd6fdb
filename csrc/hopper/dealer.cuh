// Deals tile numbers to clusters. The first two waves go in turn, and the later ones either in turn
// or on demand.
//
// In turn costs nothing, but clusters drift apart when tiles differ in size, until those that read
// the same weights no longer meet in L2. On demand, from a counter in global memory, neighbouring
// tiles start together however long the kernel has run. Who computes a tile never affects its bits.
#pragma once

#include <cuda/atomic>

#include "hopper/ring.cuh"

namespace gemm_dispatch::hopper {

// Lives in a call's scratch, which starts out as garbage. Zeroing it from the host would take a
// second launch, so the first cluster opens it, and whoever draws the last number closes it again
// for the next kernel that is given the same memory.
struct TileCounter {
  static constexpr uint64_t kOpen = 0xffb1'7fa5'ff93'7fc9;  // NaNs that no arithmetic yields

  uint64_t state;
  int drawn;
};

class Dealer {
 public:
  // How a cluster's first block passes a number on to the others.
  struct Storage {
    RingBarriers<1> ring;
    int index;
  };

  __device__ __forceinline__ Dealer(TileCounter* counter, Storage& storage, int tiles, int blocks,
                                    int rank)
      : counter_(counter),
        storage_(storage),
        relay_(storage.ring),
        tiles_(tiles),
        blocks_(blocks),
        rank_(rank) {}

  __device__ __forceinline__ static int first() { return cute::cluster_id_in_grid().x; }

  // To be called once after each tile.
  __device__ __forceinline__ int next(int previous) {
    if (counter_ && previous == 0 && rank_ == 0 && tiles_ > clusters()) {
      counter_->drawn = 0;
      state().store(TileCounter::kOpen, cuda::memory_order_release);
    }
    if (!counter_ || previous < clusters()) return previous + clusters();
    if (rank_ != 0) return receive();

    if (previous < 2 * clusters()) {
      while (state().load(cuda::memory_order_acquire) != TileCounter::kOpen) __nanosleep(200);
    }
    // Every tile after the first wave is followed by one draw.
    const int drawn = atomicAdd(&counter_->drawn, 1);
    if (drawn == tiles_ - clusters() - 1) state().store(0, cuda::memory_order_relaxed);
    if (blocks_ > 1) send(2 * clusters() + drawn);
    return 2 * clusters() + drawn;
  }

 private:
  __device__ __forceinline__ static int clusters() { return cute::cluster_grid_dims().x; }

  __device__ __forceinline__ cuda::atomic_ref<uint64_t, cuda::thread_scope_device> state() const {
    return cuda::atomic_ref<uint64_t, cuda::thread_scope_device>(counter_->state);
  }

  __device__ __forceinline__ void send(int index) {
    relay_.await_emptied();
    for (int rank = 1; rank < blocks_; ++rank) {
      cute::store_shared_remote(index, cute::cast_smem_ptr_to_uint(&storage_.index),
                                cute::cast_smem_ptr_to_uint(&relay_.filled()), rank);
    }
    relay_.advance();
  }

  __device__ __forceinline__ int receive() {
    relay_.filled().arrive_and_expect_tx(sizeof(int));
    relay_.await_filled();
    const int index = *static_cast<volatile int*>(&storage_.index);
    // After the last number nothing more comes. The test also makes the read finish first.
    if (index < tiles_) relay_.emptied().arrive(0u);
    relay_.advance();
    return index;
  }

  TileCounter* const counter_;
  Storage& storage_;
  RingCursor<1> relay_;
  const int tiles_, blocks_, rank_;
};

}  // namespace gemm_dispatch::hopper
