// Persistent blocks take tiles in turn. Every thread both copies and multiplies, round a ring of
// stages of which all but one are on their way:
//
//   step s:  await s | barrier | request s + kStages - 1, where s - 1 was | multiply s
//
// The ring runs on from one tile into the next, so loads never pause, however short K is.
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
  static constexpr int kStages =
      (Tiling::kSharedBytes - sizeof(TileTable) - sizeof(Tile[2])) / sizeof(Stage);
  static_assert(kStages >= 2);

  // Between tiles the stage that was multiplied last is free.
  union Slot {
    Stage stage;
    typename Terms<Mainloop>::Table terms;
    ShuffleScan<Tiling::kThreads> scan;
  } slots[kStages];
  TileTable table;
  Tile tiles[2];  // this one and the next, for which the registers have no room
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

// How many of a tile's steps meet no edge, and need no smaller copies than chunks.
template <class Tiling>
__device__ __forceinline__ int interior_steps(const Call& call, const Tile& tile) {
  const bool is_aligned = lesser(call.x_alignment, call.w_alignment) == kChunk;
  const bool has_all_cols = call.shape.n - tile.first_col >= Tiling::kCols;
  return is_aligned && has_all_cols
             ? lesser<int>(tile.steps, unsigned(call.shape.k) / Tiling::kDepth)
             : 0;
}

template <class Mainloop, class Tiling = typename Mainloop::Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kResident)
    mma_kernel(const __grid_constant__ Params<Tiling> params) {
  constexpr int kStages = Shared<Mainloop>::kStages;
  static_assert(sizeof(Shared<Mainloop>) <= Tiling::kSharedBytes);
  extern __shared__ __align__(128) unsigned char memory[];
  auto& shared = shared_at<Shared<Mainloop>>(opaque(shared_address(memory)));
  const Call& call = params.call;
  const auto& scheduler = params.scheduler;

  if (threadIdx.x == 0) shared.tiles[0] = {};  // it only starts the next
  __syncthreads();
  if (!scheduler.is_settled()) await_previous_kernel();
  scheduler.prepare(shared.table, shared.slots[0].scan, blockIdx.x, 0, [](int, int) {});
  if (scheduler.is_settled()) await_previous_kernel();

  Mainloop mainloop;
  int slot = 0, emptied = kStages - 1;
  int wanted = 0, to_load = 0, interior = 0;  // steps of the tile that is being loaded

  for (int next = blockIdx.x, own = 0;; next += gridDim.x) {
    typename Mainloop::Sums sums[Tiling::kBands] = {};
    Terms<Mainloop> terms;
    const int rows = shared.tiles[own].rows, steps = shared.tiles[own].steps;
    // Idle turns keep the loads from running more than one tile ahead.
    const int turns = greater(steps, kStages - 1);
    GD_KEEP_LOOP
    for (int step = 0; step < turns; ++step, ++wanted) {
      auto &stage = shared.slots[slot].stage, &free = shared.slots[emptied].stage;
      if (step + kStages - 1 == turns) {
        const Seat<Tiling> seat;
        const bool is_left = next < scheduler.size(shared.table);
        const Tile loading = is_left ? scheduler.tile(shared.table, next, 0) : Tile{};
        if (seat.thread == 0) shared.tiles[1 - own] = loading;
        mainloop.seek(call, loading, seat);
        wanted = 0, to_load = loading.steps, interior = interior_steps<Tiling>(call, loading);
        terms = {call, shared.tiles[own], seat, params.activator.ending != Ending::kNone};
      }
      await_copies<kStages - 2>();
      if (step < steps) mainloop.settle(call, stage, rows);
      __syncthreads();

      const bool is_interior = wanted < interior && step < steps;
      if (!is_interior && wanted < to_load) mainloop.load(call, free, wanted);
      if (step < steps) {
        with_height<Tiling>(rows, [&](auto bands) {
          mainloop.template multiply<bands()>(call, stage, step, sums, [&](int half) {
            mainloop.load_interior(call, free, wanted, is_interior, half);
          });
        });
      }
      commit_copies();
      emptied = slot, slot = slot + 1 == kStages ? 0 : slot + 1;
    }
    __syncthreads();

    const Seat<Tiling> seat;
    const Epilogue<Mainloop> epilogue(call, params.activator, shared.tiles[own], seat);
    auto& table = shared.slots[emptied].terms;
    terms.share(table, seat);
    epilogue.write(sums, table);
    own = 1 - own;
    if (shared.tiles[own].is_end()) return;
    mainloop.begin(call, shared.tiles[own]);
  }
}

}  // namespace gemm_dispatch::mma
