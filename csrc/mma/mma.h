// The mma.sync + cp.async kernel, for compute capability 8.0 and up. Start at kernel.cuh.
#pragma once

#include "common/plan.h"
#include "moe/activation.h"

namespace gemm_dispatch::mma {

// Loads a kernel, to show that this backend has code for the card.
void load();

// With the formats, `rows` and `cols` name a line of tiles.def.
std::unique_ptr<Plan> plan(const GemmShape& shape, int rows, int cols);

// A layer's first GEMM on sorted pairs: it gathers their rows of x, and writes their activations.
// `shape.n` counts the rows of w13, gates and ups alike.
std::unique_ptr<Plan> plan_gathered(const GemmShape& shape, moe::Activation activation, int rows,
                                    int cols);

}  // namespace gemm_dispatch::mma
