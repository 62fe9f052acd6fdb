// CUTLASS's Ampere grouped GEMM, for fp16 and bf16. The rows of x and out must be contiguous, and
// either the rows or the columns of w.
#pragma once

#include "common/plan.h"

namespace gemm_dispatch::cutlass_grouped {

// Loads a kernel, to show that this backend has code for the card.
void load();

// `tile` is "32x128" or "128x128", which need everything in whole 16-byte vectors, or
// "64x128_unaligned".
std::unique_ptr<Plan> plan(const GemmShape& shape, const std::string& tile);

}  // namespace gemm_dispatch::cutlass_grouped
