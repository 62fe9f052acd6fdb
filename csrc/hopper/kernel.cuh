// The skeleton: scheduler x loader x mainloop x epilogue. A block stays on its multiprocessor
// until no tile is left. Its warps have one role each, and meet only at rings in shared memory:
//
//   scheduler --tiles--+--> loader, and gatherers if x needs them
//                      |      | stages
//                      +--> consumer warpgroups: mainloop, K split, epilogue
//                      |      | buffers
//                      +--> storers
//
// Each role runs ahead of the next as far as its ring allows, so the search for the next tile and
// its first loads, and the last tile's stores, all hide behind the arithmetic.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/async_copy.cuh"
#include "common/launch.cuh"
#include "common/shuffle_scan.cuh"
#include "common/warp.cuh"
#include "hopper/dealer.cuh"
#include "hopper/k_split.cuh"
#include "hopper/mainloops/stage_reader.cuh"
#include "hopper/progress.cuh"

// For lambdas: a real call would make ptxas serialise the wgmmas inside it.
#define GD_INLINE __attribute__((always_inline))

namespace gemm_dispatch::hopper {

// A wgmma's width is part of the instruction, so a consumer has a copy of its mainloop for every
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

template <class Stages, class Scheduler, class Loader, class Mainloop, class Epilogue>
struct Kernel {
  using Tiling = typename Stages::Tiling;
  using Scales = typename Mainloop::Scales;
  using Mailboxes = typename KSplit<Tiling>::Mailbox[Tiling::kConsumers];

  static constexpr int kGatherers = Loader::kGatherThreads;
  static constexpr int kStorers = Epilogue::kHasStorer ? lesser(Tiling::kConsumers, 2) : 0;
  static constexpr int kThreads = (Tiling::kConsumers + 1) * kWarpgroup + kGatherers;
  // A thread's registers. The consumers take those that the other roles do not need.
  static constexpr int kAtLaunch = 8192 / (kThreads * Tiling::kResident) * 8, kFewest = 40;
  static constexpr int kMost =
      (kFewest + (kAtLaunch - kFewest) * kThreads / (Tiling::kConsumers * kWarpgroup)) / 8 * 8;
  // Blocks that hand their sums over store nothing, so their epilogue's memory is free for it.
  static constexpr bool kCanSplitK = Tiling::kSplitsK && !kGatherers;
  static_assert(!kCanSplitK || (Mainloop::kHasPartialSums &&
                                sizeof(Mailboxes) <= sizeof(typename Epilogue::Storage)));

  Loader loader;
  Scales scales;
  Epilogue epilogue;
  Scheduler scheduler;
  Cluster cluster;
  TileCounter* counter;          // null to deal tiles in turn
  unsigned* progress = nullptr;  // with this, the counter is zero already

  static constexpr int kQueuedTiles = 8, kConsumerWarps = 4 * Tiling::kConsumers;

  struct Shared {
    Stages stages;
    typename Epilogue::Storage epilogue;
    typename Scales::Stage scales[Tiling::kStages];
    typename Scheduler::Storage scheduler;
    ShuffleScan<> scan;
    Tile tiles[kQueuedTiles];
    RingBarriers<kQueuedTiles> tile_ring;
    RingBarriers<Tiling::kStages> stage_ring;
    RingBarriers<Tiling::kStoreBuffers> store_rings[Tiling::kConsumers];
    cutlass::arch::ClusterBarrier loader_nearly_done;
    Dealer::Storage dealer;
    RingBarriers<1> split_rings[Tiling::kConsumers];
  };

  __device__ __forceinline__ void run(Shared& shared) const {
    const int warp = warp_index(), lane = threadIdx.x % 32;
    const int first = Dealer::first(), rank = cute::block_rank_in_cluster();

    // Set up what does not depend on the previous kernel.
    if (threadIdx.x == 0) {
      shared.tile_ring.init(1, 1 + kGatherers / 32 + kConsumerWarps + kStorers);
      for (auto& ring : shared.store_rings) ring.init(4, 1);
      shared.loader_nearly_done.init(1);
      shared.dealer.ring.init(1, greater(cluster.size() - 1, 1));
      shared.stage_ring.init(1 + kGatherers + Scales::kLanes,
                             kConsumerWarps * kFreeingLanes * cluster.multicast);
      for (auto& ring : shared.split_rings) KSplit<Tiling>::init(ring, cluster.k_split);
      cutlass::arch::fence_barrier_init();
    } else if (threadIdx.x == 32) {
      loader.prefetch_descriptors();
      scales.prefetch_descriptors();
      epilogue.prefetch_descriptors();
    }
    sync_cluster();

    const auto prefetch = [&](int group, int first_col) {
      if (rank == 0) loader.weights.prefetch(group, first_col);
    };
    const auto await_operands = [&] {
      await_previous_kernel();
      if (warp == kConsumerWarps && !progress) Dealer::open(counter, lane);
    };
    // A layer's second GEMM finds its tiles, and has L2 start on them, while the first drains.
    if (!scheduler.is_settled()) await_operands();
    scheduler.prepare(shared.scheduler, shared.scan, first, threadIdx.x, prefetch);
    if (scheduler.is_settled()) await_operands();

    if (warp >= kConsumerWarps) {
      if constexpr (Tiling::kConsumers > 1) cutlass::arch::warpgroup_reg_dealloc<kFewest>();
      const int role = warp - kConsumerWarps;
      if (role >= 4) {
        gather(shared, threadIdx.x % kWarpgroup);
      } else if (role == 1 && Scales::kLanes > 0) {
        load(shared, rank, lane);
      } else if (cute::elect_one_sync()) {
        if (role == 0) {
          schedule(shared, first, rank);
        } else if (role == 1) {
          if constexpr (Scales::kLanes == 0) load(shared, rank, 0);
        } else if (role - 2 < kStorers) {
          store(shared, role - 2, rank);
        }
      }
    } else {
      if constexpr (Tiling::kConsumers > 1) cutlass::arch::warpgroup_reg_alloc<kMost>();
      consume(shared, Seat{warp / 4, warp % 4, lane, rank});
    }

    // Neighbours may still signal this block's barriers, or read its sums.
    if (cluster.size() > 1) sync_cluster();
  }

 private:
  __device__ __forceinline__ void schedule(Shared& shared, int first, int rank) const {
    RingCursor queue(shared.tile_ring);
    const auto publish = [&](const Tile& tile) {
      queue.await_emptied();
      shared.tiles[queue.slot()] = tile;
      queue.filled().arrive();
      queue.advance();
    };

    const int tiles = scheduler.size(shared.scheduler);
    Dealer dealer(counter, shared.dealer, tiles, cluster.size(), rank);
    for (int index = first, done = 0; index < tiles; index = dealer.next(index), ++done) {
      publish(scheduler.tile(shared.scheduler, index, rank));
      if (counter) shared.loader_nearly_done.wait(done % 2);
    }
    publish({});
  }

  // One thread's work, unless the scales need the whole warp.
  __device__ __forceinline__ void load(Shared& shared, int rank, int lane) const {
    const auto once = [](auto work) {
      if constexpr (Scales::kLanes > 0) __syncwarp();
      if (Scales::kLanes == 0 || cute::elect_one_sync()) work();
    };
    RingCursor stage(shared.stage_ring);
    for_each_tile(shared, [&](const Tile tile, auto& queue) {
      // The next tile is drawn as late as hides the draw, so that it starts beside its neighbours.
      const int end = tile.first_step + tile.steps;
      const int notice = counter ? end - 1 - Tiling::kStages : end;
      if (notice < tile.first_step) once([&] { shared.loader_nearly_done.arrive(); });
      typename Scales::Feed feed{scales, tile, lane};
      for (int step = tile.first_step; step < end; ++step, stage.advance()) {
        stage.await_emptied();
        feed.load(step, shared.scales[stage.slot()], stage.filled());
        once([&] {
          loader.load(tile, step, rank, shared.stages.at[stage.slot()], stage.filled());
          if (step == notice) shared.loader_nearly_done.arrive();
        });
      }
      once([&] { queue.emptied().arrive(); });
    });
    if constexpr (Scales::kLanes > 0) drain_copies();
  }

  __device__ __forceinline__ void gather(Shared& shared, int thread) const {
    if constexpr (kGatherers > 0) {
      RingCursor stage(shared.stage_ring);
      for_each_tile(shared, [&](const Tile tile, auto& queue) {
        loader.gather(tile, thread, shared.stages, stage);
        arrive_as_warp(queue.emptied(), thread % 32);
      });
      drain_copies();
    }
  }

  __device__ __forceinline__ void consume(Shared& shared, Seat seat) const {
    RingCursor buffer(shared.store_rings[seat.consumer]);
    Mainloop mainloop({shared.stages, shared.stage_ring, cluster, seat, kGatherers > 0}, scales,
                      shared.scales, seat);
    auto& mailbox = reinterpret_cast<Mailboxes&>(shared.epilogue)[seat.consumer];
    KSplit<Tiling> split(shared.split_rings[seat.consumer], &mailbox, cluster.k_split, seat);

    for_each_tile(shared, [&](const Tile& tile, auto& queue) GD_INLINE {
      // Before the mainloop, which hides the latency, unless that has no registers to spare.
      constexpr bool kIsFull = Tiling::kFillsRegisters;
      decltype(epilogue.prefetch(tile, seat)) prefetched;
      if constexpr (!kIsFull) prefetched = epilogue.prefetch(tile, seat);
      constexpr int kWidths = Tiling::kRows / Tiling::kRowStep;
      TileSums<Tiling> sums;
      pin(sums.at);
      bool has_total = true;
      with_constant<Tiling::kIsWide ? kWidths : 1, kWidths>(
          ceil_div(tile.rows, Tiling::kRowStep), [&](auto width) GD_INLINE {
            Sums<Tiling, width * Tiling::kRowStep / kRowUnit> own;
            own.copy_from(sums);
            mainloop.accumulate(tile, own);
            if constexpr (kCanSplitK) has_total = split.reduce(own);
            sums.copy_from(own);
          });
      if constexpr (Mainloop::kScalesLast) {
        if (tile.steps > 0) mainloop.scale_and_release(tile, sums);
      }
      if constexpr (kIsFull) prefetched = epilogue.prefetch(tile, seat);
      if (has_total) epilogue.write(tile, sums, prefetched, seat, shared.epilogue, buffer);
      arrive_as_warp(queue.emptied(), seat.lane);
    });
  }

  __device__ __forceinline__ void store(Shared& shared, int storer, int rank) const {
    if constexpr (kStorers > 0) {
      // With four consumers it has two. They fill the same number of buffers for each tile.
      RingCursor buffer(shared.store_rings[storer]);
      Progress<Scheduler> own(scheduler, progress, storer, kStorers);
      for_each_tile(shared, [&](const Tile tile, auto& queue) {
        own.reach(tile);
        if (cluster.k_split == 1 || rank == 0) {
          if constexpr (Tiling::kConsumers > kStorers) {
            auto other = buffer.in(shared.store_rings[storer + kStorers]);
            epilogue.store(tile, storer + kStorers, shared.epilogue, other);
          }
          epilogue.store(tile, storer, shared.epilogue, buffer);
        }
        queue.emptied().arrive();
      });
      own.reach({});
    }
  }

  // `work` gives its place in the queue back when it is done with the tile.
  template <class Work>
  __device__ __forceinline__ static void for_each_tile(Shared& shared, Work work) {
    for (RingCursor queue(shared.tile_ring);; queue.advance()) {
      queue.await_filled();
      const Tile& tile = shared.tiles[queue.slot()];
      if (tile.is_end()) return;
      work(tile, queue);
    }
  }

  __device__ __forceinline__ void sync_cluster() const {
    __syncwarp();
    cluster.size() > 1 ? cute::cluster_sync() : __syncthreads();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::Tiling::kResident)
    hopper_gemm_kernel(const __grid_constant__ Kernel kernel) {
  extern __shared__ __align__(1024) unsigned char shared[];
  kernel.run(*reinterpret_cast<typename Kernel::Shared*>(shared));
}

template <class Kernel>
Launch launch_of(Cluster cluster) {
  static_assert(sizeof(typename Kernel::Shared) <= (228 / Kernel::Tiling::kResident - 1) * 1024);
  if (lesser(cluster.multicast, cluster.k_split) != 1) {
    throw std::invalid_argument("a cluster either multicasts or splits K");
  }
  if (cluster.k_split > 1 && !Kernel::kCanSplitK) {
    throw std::invalid_argument("this kernel cannot split K");
  }
  return {reinterpret_cast<const void*>(hopper_gemm_kernel<Kernel>), Kernel::kThreads,
          sizeof(typename Kernel::Shared), cluster.size()};
}

}  // namespace gemm_dispatch::hopper
