// Some of the rows that the combine adds up for a token, and their weights. They lie in shared
// memory, and a thread has all their loads in flight at once.
#pragma once

#include "moe/choices.h"

namespace gemm_dispatch::moe {

template <int kCount>
struct alignas(16) Terms {
  int rows[kCount];  // -1 for an invalid pair, or past the last
  float weights[kCount];

  // A thread's part in filling them.
  __device__ __forceinline__ void set(int at, const Choices& choices, const int* pair_rows,
                                      int token, int slot) {
    const int top_k = choices.shape.top_k;
    const int row = slot < top_k ? pair_rows[token * top_k + slot] : -1;
    const float weight = slot < top_k ? choices.weight(token, slot) : 1;
    rows[at] = row;
    weights[at] = row < 0 ? 0 : weight;  // an invalid pair's may be NaN
  }

  // For the pack at `col` of an array of `cols`.
  template <class P>
  __device__ __forceinline__ void add_to(float (&sums)[P::kSize], const void* array, int col,
                                         int cols) const {
    P loaded[kCount] = {};
    GD_UNROLL
    for (int j = 0; j < kCount; ++j) {
      if (rows[j] >= 0 && col < cols) loaded[j] = P::load(array, int64_t(rows[j]) * cols + col);
    }
    GD_UNROLL
    for (int j = 0; j < kCount; ++j) {
      GD_UNROLL
      for (int i = 0; i < P::kSize; ++i) sums[i] += weights[j] * loaded[j][i];
    }
  }
};

}  // namespace gemm_dispatch::moe
