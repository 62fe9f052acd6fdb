// Where the results go, and the kernel that adds up the shares of a part.
#pragma once

#include "common/launch.cuh"

namespace gemm_dispatch::prenorm {

// [part, row, column], where column n is the sum of squares.
struct Results {
  float *products, *squares;
  Strides product_strides, square_strides;
  int n;

  __device__ __forceinline__ float& at(int part, int row, int col) const {
    return col < n ? products[product_strides.at(part, row, col)]
                   : squares[square_strides.at(part, row, 0)];
  }

  __device__ __forceinline__ int64_t row_stride(int col) const {
    return col < n ? product_strides.row : square_strides.row;
  }
};

// Blocks that split a part of K leave their shares in scratch, and this adds them in a fixed order.
class ShareAdder {
 public:
  ShareAdder(const GemmShape& shape, int ways);

  size_t scratch_bytes() const { return sizeof(float) * parts_ * ways_ * outputs_; }

  // With a part for each share.
  Results shares_in(void* scratch) const {
    auto* start = static_cast<float*>(scratch);
    const Strides packed{outputs_, n_ + 1, 1};
    return {start, start + n_, packed, packed, n_};
  }

  void launch(const void* scratch, const Results& results, cudaStream_t stream) const;

 private:
  Launch launch_;
  int parts_, ways_, n_;
  int64_t outputs_;  // of one part
};

}  // namespace gemm_dispatch::prenorm
