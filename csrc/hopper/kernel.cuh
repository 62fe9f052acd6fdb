// The skeleton: scheduler x loader x mainloop x epilogue. One block stays on each multiprocessor
// and takes every n-th tile. Its warps have one role each, and meet only at two rings:
//
//   scheduler warp --tiles--+--> loader --stages--+
//                           |                     v
//                           +--> consumer warpgroups: mainloop, K split, epilogue
//
// Each role runs ahead of the next as far as its ring allows, so the search for the next tile and
// its first loads are over before the consumers have stored this one.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/device.cuh"
#include "common/launch.cuh"
#include "hopper/k_split.cuh"

namespace gemm_dispatch::hopper {

// A wgmma's width is part of the instruction, so a consumer has a copy of its work for every
// width, and bisects its way to the one that a tile needs.
template <int kLeast, int kMost, class Work>
__device__ __forceinline__ void with_constant(int value, Work work) {
  constexpr int kMiddle = (kLeast + kMost) / 2;
  if constexpr (kLeast == kMost) {
    work(std::integral_constant<int, kLeast>{});
  } else if (value <= kMiddle) {
    with_constant<kLeast, kMiddle>(value, work);
  } else {
    with_constant<kMiddle + 1, kMost>(value, work);
  }
}

template <class Tiling, class Stages, class Scheduler, class Loader, class Mainloop, class Epilogue>
struct Kernel {
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kResident = Tiling::kResident;
  // Blocks that hand their sums over store nothing, so their epilogue's memory is free for it.
  static constexpr bool kCanSplitK =
      sizeof(typename KSplit<Tiling>::Mailbox) <= sizeof(typename Epilogue::Storage);

  Loader loader;
  Epilogue epilogue;
  Scheduler scheduler;
  Cluster cluster;

  static constexpr int kQueuedTiles = 8, kConsumerWarps = 4 * Tiling::kConsumers;

  struct Shared {
    Stages stages;
    typename Epilogue::Storage epilogue[Tiling::kConsumers];
    typename Scheduler::Storage scheduler;
    Tile tiles[kQueuedTiles];
    RingBarriers<kQueuedTiles> tile_ring;
    RingBarriers<Tiling::kStages> stage_ring;
    RingBarriers<1> split_rings[Tiling::kConsumers];
  };

  __device__ __forceinline__ void run(Shared& shared) const {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int rank = cute::block_rank_in_cluster();

    // Set up what does not depend on the previous kernel.
    if (threadIdx.x == 0) {
      shared.tile_ring.init(1, kConsumerWarps + Loader::kWriters);
      shared.stage_ring.init(Loader::kWriters, kConsumerWarps * cluster.multicast);
      for (auto& ring : shared.split_rings) KSplit<Tiling>::init(ring, cluster.k_split);
      cutlass::arch::fence_barrier_init();
    } else if (threadIdx.x == 32) {
      loader.prefetch_descriptors();
      epilogue.prefetch_descriptors();
    }
    sync_cluster();

    await_previous_kernel();
    scheduler.prepare(shared.scheduler, BlockTeam{});

    // Part ways, the consumers taking the registers that the others do not need.
    if (warp >= kConsumerWarps) {
      if constexpr (Tiling::kConsumers > 1) cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp == kConsumerWarps && cute::elect_one_sync()) load(shared, rank);
      if (warp == kConsumerWarps + 1 && cute::elect_one_sync()) schedule(shared, rank);
    } else {
      if constexpr (Tiling::kConsumers > 1) cutlass::arch::warpgroup_reg_alloc<232>();
      consume(shared, Seat{warp / 4, warp % 4, lane, rank});
    }

    // Neighbours may still signal this block's barriers, or read its sums.
    if (cluster.size() > 1) sync_cluster();
  }

 private:
  __device__ __forceinline__ void schedule(Shared& shared, int rank) const {
    RingCursor queue(shared.tile_ring);
    const int clusters = cute::cluster_grid_dims().x;
    for (int index = cute::cluster_id_in_grid().x;; index += clusters) {
      const Tile tile = scheduler.tile(shared.scheduler, index, rank);
      queue.await_emptied();
      shared.tiles[queue.slot()] = tile;
      queue.filled().arrive();
      queue.advance();
      if (tile.is_end()) return;
    }
  }

  __device__ __forceinline__ void load(Shared& shared, int rank) const {
    RingCursor queue(shared.tile_ring);
    RingCursor stage(shared.stage_ring);
    for (;; queue.advance()) {
      queue.await_filled();
      const Tile tile = shared.tiles[queue.slot()];
      if (tile.is_end()) return;
      loader.load(tile, rank, shared.stages, stage);
      queue.emptied().arrive();
    }
  }

  __device__ __forceinline__ void consume(Shared& shared, Seat seat) const {
    auto& storage = shared.epilogue[seat.consumer];
    RingCursor queue(shared.tile_ring);
    Mainloop mainloop(shared.stages, shared.stage_ring, cluster, seat);
    KSplit<Tiling> split(shared.split_rings[seat.consumer], &storage, cluster.k_split, seat);
    typename Epilogue::State state;

    for (;; queue.advance()) {
      queue.await_filled();
      const Tile& tile = shared.tiles[queue.slot()];  // left there, since registers are scarce
      if (tile.is_end()) break;
      epilogue.begin(tile, seat, state);
      with_constant<1, Tiling::kRows / kRowUnit>(ceil_div(tile.rows, kRowUnit), [&](auto units) {
        Sums<Tiling, units> sums;
        mainloop.accumulate(tile.steps, sums);
        if constexpr (kCanSplitK) {
          if (!split.reduce(sums)) return;
        }
        epilogue.finish(tile, seat, state, sums, storage);
      });
      __syncwarp();
      if (seat.lane == 0) queue.emptied().arrive();
    }
    epilogue.drain();
  }

  __device__ __forceinline__ void sync_cluster() const {
    __syncwarp();
    cluster.size() > 1 ? cute::cluster_sync() : __syncthreads();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    hopper_gemm_kernel(const __grid_constant__ Kernel kernel) {
  extern __shared__ __align__(1024) unsigned char shared[];
  kernel.run(*reinterpret_cast<typename Kernel::Shared*>(shared));
}

}  // namespace gemm_dispatch::hopper
