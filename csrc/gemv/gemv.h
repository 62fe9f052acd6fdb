// Weight streaming, for groups of a few rows.
#pragma once

#include "common/plan.h"
#include "moe/activation.h"
#include "moe/choices.h"

namespace gemm_dispatch::gemv {

// Loads a kernel, to show that this backend has code for the card.
void load();

// `k_split` warps, 1, 2, 4 or 8, share each strip of output columns. A tile has 8 rows.
std::unique_ptr<Plan> plan(const GemmShape& shape, int k_split);

// A decode step's two GEMMs, with no sort, for a plain x and weights stored [N, K]. With fp8
// weights they quantise x themselves. Whichever is given the routing weights applies them. Their x
// and out are [token, choice, column], with a choice stride of 0 for the layer's input and output.
// Up to 16 warps split K. The second must be launched straight after the first: see decode.cuh.
std::unique_ptr<Plan> plan_pairs(const GemmShape& shape, moe::Activation activation,
                                 moe::ChoicesShape choices, int k_split, bool admits_late);
std::unique_ptr<Plan> plan_weighted_sum(const GemmShape& shape, moe::ChoicesShape choices,
                                        int k_split);

// The same two, which read an expert once for all its pairs. They take the unguarded 4-bit strips,
// and either can follow or precede one of the above.
std::unique_ptr<Plan> plan_visits(const GemmShape& shape, moe::Activation activation,
                                  moe::ChoicesShape choices);
std::unique_ptr<Plan> plan_visited_sum(const GemmShape& shape, moe::ChoicesShape choices);

}  // namespace gemm_dispatch::gemv
