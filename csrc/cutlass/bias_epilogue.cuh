// CUTLASS's epilogue adds a matrix C, which must be laid out like the output. This one reads C as
// a single row for all of the output's rows, with any stride and alignment.
#pragma once

#include <cutlass/epilogue/threadblock/epilogue.h>

#include "common/gemm.h"

namespace gemm_dispatch::cutlass_grouped {

// Stores as `Stock` does. When it loads, the "leading dimension" is the stride between columns,
// and a null pointer is a bias of zero.
template <class Stock>
class BiasTileIterator : public Stock {
 public:
  using Element = typename Stock::Element;
  using ThreadMap = typename Stock::ThreadMap;

  __device__ BiasTileIterator(const typename Stock::Params& params, Element* pointer,
                              cutlass::MatrixCoord extent, int thread, cutlass::MatrixCoord corner)
      : Stock(params, pointer, extent, thread, corner),
        bias_(pointer),
        stride_(params.stride / int64_t(sizeof(Element))) {}

  // A fragment is rows of vectors, the vectors Delta::kColumn apart.
  __device__ void load(typename Stock::Fragment& fragment) const {
    constexpr int kVector = Stock::kElementsPerAccess;
    constexpr int kPerRow = ThreadMap::Iterations::kColumn * kVector;
    fragment.clear();
    if (!bias_) return;
    GD_UNROLL
    for (int i = 0; i < kPerRow; ++i) {
      const int col =
          this->thread_start_column() + i / kVector * ThreadMap::Delta::kColumn + i % kVector;
      const Element value = bias_[lesser(col, this->extent_column() - 1) * stride_];
      GD_UNROLL
      for (int at = i; at < Stock::Fragment::kElements; at += kPerRow) fragment[at] = value;
    }
  }

 private:
  const Element* bias_;
  int64_t stride_;
};

template <class Stock>
using BiasEpilogue = cutlass::epilogue::threadblock::Epilogue<
    typename Stock::Shape, typename Stock::WarpMmaOperator, Stock::kPartitionsK,
    BiasTileIterator<typename Stock::OutputTileIterator>,
    typename Stock::AccumulatorFragmentIterator, typename Stock::WarpTileIterator,
    typename Stock::SharedLoadIterator, typename Stock::OutputOp, typename Stock::Padding,
    Stock::Base::kFragmentsPerIteration>;

}  // namespace gemm_dispatch::cutlass_grouped
