#include "cutlass/grouped_plan.cuh"

namespace gemm_dispatch::cutlass_grouped {

template std::unique_ptr<Plan> plan_tiled<ShortTile>(const GemmShape&);

}  // namespace gemm_dispatch::cutlass_grouped
