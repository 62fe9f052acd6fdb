// The portable fallback: any format, dtype, shape, stride and alignment, without tensor cores.
#pragma once

#include "common/plan.h"

namespace gemm_dispatch::hgemm {

// `tile` is "16x64" or "128x128", rows by columns.
std::unique_ptr<Plan> plan(const GemmShape& shape, const std::string& tile);

}  // namespace gemm_dispatch::hgemm
