// Deals tile numbers to clusters. The first two waves go in turn, and the later ones either in turn
// or on demand.
//
// In turn costs nothing, but clusters drift apart when tiles differ in size, until those that read
// the same weights no longer meet in L2. On demand, from a counter in global memory, neighbouring
// tiles start together however long the kernel has run. Who computes a tile never affects its bits.
#pragma once

#include "hopper/ring.cuh"

namespace gemm_dispatch::hopper {

// It lives in a call's scratch, which starts out as garbage. Zeroing it from the host would take a
// second launch, so the first cluster zeroes it, and nobody waits for that. From then on each
// number is drawn once, and the first cluster draws until none is left. So whatever another draws
// too early, every tile is computed: at worst one is computed twice, to the same bits.
using TileCounter = unsigned;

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

  // For the whole warp that will deal, as soon as the scratch is this kernel's.
  __device__ __forceinline__ static void open(TileCounter* counter, int lane) {
    if (counter && blockIdx.x == 0 && lane == 0) *static_cast<volatile TileCounter*>(counter) = 0;
    __syncwarp();
  }

  // To be called once after each tile.
  __device__ __forceinline__ int next(int previous) {
    if (!counter_ || previous < clusters()) return previous + clusters();
    if (rank_ != 0) return receive();
    const int index = draw();
    if (blocks_ > 1) send(index);
    return index;
  }

 private:
  __device__ __forceinline__ static int clusters() { return cute::cluster_grid_dims().x; }

  // Every tile after the first wave is followed by one draw, so any higher number is garbage. To
  // leave on seeing one would be right too, but would leave the others more to do.
  __device__ __forceinline__ int draw() const {
    constexpr int kMostTries = 256;
    GD_KEEP_LOOP
    for (int tries = 0; tries < kMostTries; ++tries, __nanosleep(200)) {
      const unsigned drawn = atomicAdd(counter_, 1);
      if (drawn < unsigned(tiles_ - clusters())) return 2 * clusters() + drawn;
    }
    return tiles_;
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
