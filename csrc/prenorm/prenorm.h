// The pre-norm GEMM: d = a @ b.T in TF32, and each row's sum of squares, in one pass over a.
// kernel.cuh is the place to start reading.
#pragma once

#include "common/plan.h"

namespace gemm_dispatch::prenorm {

// Each part of K is a nearly equal number of these blocks, and has its own results.
constexpr int kPartBlock = 128;

// In `shape`, x is the bf16 a, w the fp32 b, out is d, and `groups` counts the parts. s has the
// two strides that follow.
//
// A block takes `tile_rows` rows, at most 128, and one of `ways` shares of a part.
std::unique_ptr<Plan> plan(const GemmShape& shape, int64_t squares_part, int64_t squares_row,
                           int tile_rows, int ways);

}  // namespace gemm_dispatch::prenorm
