#pragma once

#include "common/plan.h"

namespace gemm_dispatch::cublas {

// Sets `rows` rows of each of `groups` groups of `out` to sums + bias, rounded once. `sums` is
// contiguous, and either term may be null. The dtype, the width and the strides are the shape's.
void finish(const GemmShape& shape, int groups, int rows, const float* sums, const void* bias,
            void* out, cudaStream_t stream);

}  // namespace gemm_dispatch::cublas
