#include "cutlass/grouped_plan.cuh"

namespace gemm_dispatch::cutlass_grouped {

template std::unique_ptr<Plan> plan_tiled<UnalignedTile>(const GemmShape&);

}  // namespace gemm_dispatch::cutlass_grouped
