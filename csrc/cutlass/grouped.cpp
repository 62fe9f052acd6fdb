#include "cutlass/grouped.h"

#include "cutlass/tiles.h"

namespace gemm_dispatch::cutlass_grouped {

std::unique_ptr<Plan> plan(const GemmShape& shape, const std::string& tile) {
  if (tile == "32x128") return plan_tiled<ShortTile>(shape);
  if (tile == "128x128") return plan_tiled<SquareTile>(shape);
  if (tile == "64x128_unaligned") return plan_tiled<UnalignedTile>(shape);
  throw std::invalid_argument("cutlass has no tile " + tile);
}

}  // namespace gemm_dispatch::cutlass_grouped
