// Persistent blocks take tiles in turn. Every thread both copies and multiplies, round a ring of
// stages of which all but one are on their way:
//
//   step s:  await s | barrier | request s + kStages - 1, where s - 1 was | multiply s
//
// A tile's first stages are requested before the last tile is stored, which hides their latency.
#pragma once

#include "common/group_scheduler.h"
#include "common/launch.cuh"
#include "common/shuffle_scan.cuh"
#include "mma/chunks.cuh"
#include "mma/epilogue.cuh"

namespace gemm_dispatch::mma {

template <class Tiling>
struct Params {
  Call call;
  Activator activator;
  GroupScheduler<Tiling> scheduler;
};

template <class Mainloop>
struct Shared {
  using Tiling = typename Mainloop::Tiling;
  using Stage = typename Mainloop::Stage;
  using TileTable = typename GroupScheduler<Tiling>::Storage;
  static constexpr int kStages = (Tiling::kSharedBytes - sizeof(TileTable)) / sizeof(Stage);
  static_assert(kStages >= 2);

  // Between tiles the last stage is free.
  union Slot {
    Stage stage;
    typename Terms<Mainloop>::Table terms;
    ShuffleScan<Tiling::kThreads> scan;
  } slots[kStages];
  TileTable tiles;

  __device__ __forceinline__ Slot& spare() { return slots[kStages - 1]; }
};

// Calls `use` with as few bands as hold `rows`, as a constant.
template <class Tiling, int kBands = Tiling::kBands, class Use>
__device__ __forceinline__ void with_height(int rows, Use use) {
  constexpr int kFewer = kBands - Tiling::kBandStep;
  if constexpr (kFewer > 0) {
    if (rows <= kFewer * Seat<Tiling>::kBandStride) return with_height<Tiling, kFewer>(rows, use);
  }
  use(std::integral_constant<int, kBands>{});
}

template <class Mainloop, class Tiling = typename Mainloop::Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kResident)
    mma_kernel(const __grid_constant__ Params<Tiling> params) {
  constexpr int kStages = Shared<Mainloop>::kStages;
  static_assert(sizeof(Shared<Mainloop>) <= Tiling::kSharedBytes);
  extern __shared__ __align__(128) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<Mainloop>*>(memory);
  const Call& call = params.call;
  const auto& scheduler = params.scheduler;

  await_previous_kernel();
  scheduler.prepare(shared.tiles, shared.spare().scan, blockIdx.x, 0, [](int, int) {});

  Mainloop mainloop;
  Tile tile{};  // the first has nothing in it, and only starts the second
  const auto request = [&](int slot, int step) {
    if (step < tile.steps) mainloop.load(call, shared.slots[slot].stage, step);
    commit_copies();
  };

  for (int next = blockIdx.x;; next += gridDim.x) {
    typename Mainloop::Sums sums[Tiling::kBands] = {};
    int slot = 0, emptied = kStages - 1;
    GD_KEEP_LOOP
    for (int step = 0; step < tile.steps; ++step) {
      auto& stage = shared.slots[slot].stage;
      await_copies<kStages - 2>();
      mainloop.settle(call, stage);
      __syncthreads();
      request(emptied, step + kStages - 1);
      with_height<Tiling>(tile.rows, [&](auto bands) {
        mainloop.template multiply<bands()>(call, stage, step, sums);
      });
      emptied = slot, slot = slot + 1 == kStages ? 0 : slot + 1;
    }
    __syncthreads();

    const Seat<Tiling> seat;
    const Terms<Mainloop> terms(call, tile, seat, params.activator.ending != Ending::kNone);
    const Epilogue<Mainloop> epilogue(call, params.activator, tile, seat);

    tile = next < scheduler.size(shared.tiles) ? scheduler.tile(shared.tiles, next, 0) : Tile{};
    mainloop.seek(call, tile, seat);
    GD_KEEP_LOOP
    for (int step = 0; step < kStages - 1; ++step) request(step, step);

    terms.share(shared.spare().terms, seat);
    epilogue.write(sums, shared.spare().terms);
    if (tile.is_end()) return;
  }
}

}  // namespace gemm_dispatch::mma
