// The steps around a layer's GEMMs, for one chunk with at least one pair and one expert. Sorted
// rows are contiguous and start at a 16-byte boundary.
#pragma once

#include "common/step.h"
#include "moe/activation.h"
#include "moe/choices.h"

namespace gemm_dispatch::moe {

// What of w13 the sort has L2 fetch: see head_start.cuh.
struct HeadStart {
  static constexpr int kPieceBytes = 8192;

  int64_t expert_stride;  // in bytes, a multiple of 16
  int expert_pieces;
  int first_experts;  // are fetched from, chosen or not; if 0, the chosen ones are
  int blocks, block_pieces;
};

// Orders the pairs stably by expert, the invalid ones last. Writes each expert's count, each row's
// token, and each pair's row or -1 if its id is invalid. Unless they are null, it also writes
// each row's routing weight, and how many pairs are valid.
using Sort = Step<const void* /*ids*/, const void* /*weights*/, const void* /*map*/,
                  const char* /*w13*/, int* /*counts*/, int* /*row_tokens*/, int* /*pair_rows*/,
                  float* /*row_weights*/, int* /*valid*/, void* /*scratch*/>;
Sort plan_sort(ChoicesShape shape, HeadStart head_start);
size_t sort_scratch_bytes(ChoicesShape shape);

// rows[r] = hidden[row_tokens[r]], times any row_weights[r]
using Gather = Step<const void* /*hidden*/, const int* /*row_tokens*/, const float* /*row_weights*/,
                    void* /*rows*/>;
Gather plan_gather(DType dtype, int rows, int cols, TokenLayout hidden);

// Writes [rows, cols], from an array that is twice as wide if the activation is gated.
// `capacity` and the counts are a Mask's; without counts `capacity` is 1.
using Activate = Step<const void* /*projected*/, const int* /*counts*/, void* /*activated*/>;
Activate plan_activate(DType dtype, int rows, int capacity, int cols, Activation activation);

// out[t] = the sum of weight * rows[pair_rows[pair]] over t's valid pairs, in order, in fp32.
// Null weights are ones.
using Combine =
    Step<const void* /*rows*/, const void* /*weights*/, const int* /*pair_rows*/, void* /*out*/>;
Combine plan_combine(DType dtype, ChoicesShape shape, int cols, TokenLayout out);

}  // namespace gemm_dispatch::moe
