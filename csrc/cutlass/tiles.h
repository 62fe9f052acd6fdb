// The instances. Each has a file of its own, so that they compile in parallel.
#pragma once

#include "common/plan.h"

namespace gemm_dispatch::cutlass_grouped {

// Four warps share a tile. None needs more than the 99 KiB of shared memory that sm_86 has.
struct ShortTile {
  static constexpr int kRows = 32, kCols = 128, kDepth = 64, kWarpRows = 32, kWarpCols = 32;
  static constexpr int kStages = 3, kVector = 8;
};

struct SquareTile {
  static constexpr int kRows = 128, kCols = 128, kDepth = 32, kWarpRows = 64, kWarpCols = 64;
  static constexpr int kStages = 4, kVector = 8;
};

// cp.async cannot copy a single 16-bit element. With two stages CUTLASS loads through registers.
struct UnalignedTile {
  static constexpr int kRows = 64, kCols = 128, kDepth = 32, kWarpRows = 32, kWarpCols = 64;
  static constexpr int kStages = 2, kVector = 1;
};

template <class Tile>
std::unique_ptr<Plan> plan_tiled(const GemmShape& shape);

}  // namespace gemm_dispatch::cutlass_grouped
