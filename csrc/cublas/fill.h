#pragma once

#include "common/plan.h"

namespace gemm_dispatch::cublas {

// Sets `rows` rows of each of `groups` groups of `out` to the bias, or to zero if that is null.
// The dtype, the width and the strides are the shape's.
void fill(const GemmShape& shape, int groups, int rows, const void* bias, void* out,
          cudaStream_t stream);

}  // namespace gemm_dispatch::cublas
