// Weight streaming, for groups of a few rows.
#pragma once

#include "common/plan.h"

namespace gemm_dispatch::gemv {

// `k_split` warps, 1, 2, 4 or 8, share each strip of output columns.
std::unique_ptr<Plan> plan(const GemmShape& shape, int k_split);

}  // namespace gemm_dispatch::gemv
