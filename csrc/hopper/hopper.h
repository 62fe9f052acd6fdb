// The persistent TMA + wgmma kernel. kernel.cuh is the place to start reading.
#pragma once

#include "common/step.h"
#include "common/tile.h"
#include "hopper/tilings.h"
#include "moe/activation.h"
#include "moe/choices.h"

namespace gemm_dispatch::hopper {

struct Variant {
  MainloopKind mainloop;
  int rows, cols;  // with the mainloop and the use, these name a line of tiles.def
  Cluster cluster;
  bool on_demand;  // how tiles are dealt: see dealer.cuh
  bool is_copied;  // whether a layer's first GEMM gets its rows in order, and so gathers none
};

// Loads a kernel, to show that this backend has code for the card.
void load();

std::unique_ptr<Plan> plan(const GemmShape& shape, const Variant& variant);

// A layer's first GEMM on sorted pairs: it gathers their rows of x, unless `is_copied`, and writes
// their activations. `shape.n` counts the rows of w13, gates and ups alike. With fp8_block operands
// and a gate, a tile of 256 columns writes them in that format too.
std::unique_ptr<Plan> plan_gathered(const GemmShape& shape, moe::Activation activation,
                                    const Variant& variant);

// A decode step's two GEMMs, with no sort. Their x and out are [token, choice, column], with a
// choice stride of 0 for the layer's input and output.
std::unique_ptr<Plan> plan_pairs(const GemmShape& shape, moe::Activation activation,
                                 moe::ChoicesShape choices, const Variant& variant);
std::unique_ptr<Plan> plan_weighted_sum(const GemmShape& shape, moe::ChoicesShape choices,
                                        const Variant& variant);

// As prenorm::plan, for aligned operands that are not empty, and tiles of at most 64 rows.
std::unique_ptr<Plan> plan_prenorm(const GemmShape& shape, int64_t squares_part,
                                   int64_t squares_row, int tile_rows, int ways);

// A moe::Combine for a GEMM that `is_trailed`: see panels.h. It destroys the rows, which lie in
// whole lines of 128 bytes. Those of `out` are aligned to 16.
using TrailingCombine = Step<void* /*rows*/, const void* /*weights*/, const int* /*pair_rows*/,
                             const unsigned* /*progress*/, void* /*out*/>;
TrailingCombine plan_trailing_combine(DType dtype, moe::ChoicesShape shape, int cols,
                                      int64_t out_stride);

}  // namespace gemm_dispatch::hopper
