// GEMMs from the cuBLAS that torch has loaded. Ragged counts must be in host memory, and groups
// must not be masked.
#pragma once

#include <vector>

#include "common/plan.h"

namespace gemm_dispatch::cublas {

// Why there is no cuBLAS to call; empty if there is.
std::string why_missing();

// cublasGemmEx and its strided-batched form, which choose their own kernels.
std::unique_ptr<Plan> plan(const GemmShape& shape);

// The names of the algorithms that cuBLASLt suggests for a uniform shape with k > 0, its favourite
// first. A bias must be contiguous and 16-byte aligned, and out's rows contiguous beside it.
std::vector<std::string> lt_algorithms(const GemmShape& shape);

// Throws unless `name` is one of lt_algorithms(shape).
std::unique_ptr<Plan> plan_lt(const GemmShape& shape, const std::string& name);

}  // namespace gemm_dispatch::cublas
