// What every part of the kernel is told about a call.
#pragma once

#include "common/tile.h"
#include "mma/layout.h"

namespace gemm_dispatch::mma {

struct Call {
  GemmShape shape;
  GemmOperands operands;
  Columns columns;
  // The most bytes, up to a chunk, that divide the addresses and outer strides of each.
  int x_alignment, w_alignment, out_alignment;

  // The row of x, and of its scales, that a row of a tile multiplies. It needs no branch, so that
  // several loads overlap.
  __device__ __forceinline__ int x_row(const Tile& tile, int row) const {
    const int* tokens = operands.routing.row_tokens;
    const int sorted = tile.first_row + row;
    return tokens && row < tile.rows ? tokens[sorted] : sorted;
  }

  __device__ __forceinline__ const float* x_scales(const Tile& tile, int row) const {
    return operands.x_scales + shape.x_quantization.scales.at(tile.group, x_row(tile, row), 0);
  }
};

}  // namespace gemm_dispatch::mma
