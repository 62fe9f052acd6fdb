// CUTLASS's epilogue adds a matrix C, which must be laid out like the output. This one takes C's
// address for that of the problem's Terms, applies those to the sums, and has CUTLASS store them.
#pragma once

#include <cutlass/epilogue/threadblock/epilogue.h>

#include "cutlass/problem_list.cuh"

namespace gemm_dispatch::cutlass_grouped {

template <class Stock>
struct Epilogue : Stock {
  using Stock::Stock;
  using StockIterator = typename Stock::OutputTileIterator;
  using Element = typename StockIterator::Element;

  struct OutputTileIterator : StockIterator {
    __device__ OutputTileIterator(const typename StockIterator::Params& params, Element* pointer,
                                  cutlass::MatrixCoord extent, int thread,
                                  cutlass::MatrixCoord corner)
        : StockIterator(params, pointer, extent, thread, corner),
          pointer(pointer),
          extent(extent),
          corner(corner) {}

    const void* pointer;
    cutlass::MatrixCoord extent, corner;
  };

  __device__ void operator()(const typename Stock::OutputOp& round, const OutputTileIterator& out,
                             typename Stock::AccumulatorTile& sums, const OutputTileIterator& c) {
    // A warp's sums are mma.sync's 16 x 8 blocks, down and then across. Warps lie the same way.
    using Warp = typename Stock::WarpMmaOperator::Shape;
    constexpr int kDown = Warp::kM / 16, kWarpsDown = Stock::Shape::kM / Warp::kM;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int top = c.corner.row() + warp % kWarpsDown * Warp::kM + lane / 4;
    const int left = c.corner.column() + warp / kWarpsDown * Warp::kN + lane % 4 * 2;

    const Terms terms = *static_cast<const Terms*>(c.pointer);
    if (const auto* bias = static_cast<const Element*>(terms.bias)) {
      GD_UNROLL
      for (int i = 0; i < sums.kElements; ++i) {
        const int col = lesser(left + i / 4 / kDown * 8 + i % 2, c.extent.column() - 1);
        sums[i] += float(bias[col * terms.bias_stride]);
      }
    }
    if (terms.row_weights) {
      GD_UNROLL
      for (int i = 0; i < sums.kElements; ++i) {
        sums[i] *= terms.row_weights[lesser(top + i / 2 % (2 * kDown) * 8, c.extent.row() - 1)];
      }
    }
    Stock::operator()(round, out, sums);
  }
};

}  // namespace gemm_dispatch::cutlass_grouped
