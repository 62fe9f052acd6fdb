// Restates a GemmShape as BLAS's column-major C[m, n] = op(A)[m, k] * op(B)[k, n], with no copy.
#pragma once

#include "cublas/library.h"

namespace gemm_dispatch::cublas {

#ifdef GD_MODERN_CUBLAS
constexpr cudaDataType kBFloat16Type = CUDA_R_16BF;
#else
constexpr cudaDataType kBFloat16Type = cudaDataType(14);  // CUDA 10's headers have no name for it
#endif

// How an array of `rows` by `cols`, with a unit stride in one of the two, looks to BLAS.
struct Matrix {
  bool transposed;
  int leading;
  int64_t batch_stride;

  // A dimension of size 1 comes with a stride of 0, which BLAS rejects.
  Matrix(const Strides& strides, int rows, int cols)
      : transposed(strides.col == 1),
        leading(int(transposed ? greater<int64_t>(strides.row, cols)
                               : greater<int64_t>(strides.col, rows))),
        batch_stride(strides.group) {}
};

// C cannot be transposed, so a row-major out is computed as out^T = w * x^T.
struct ColumnMajorGemm {
  cudaDataType type;
  Matrix c;
  bool a_is_w;
  Matrix a, b;
  cublasOperation_t op_a, op_b;
  int m, n, k;

  // For `rows` of the shape's rows.
  ColumnMajorGemm(const GemmShape& shape, int rows)
      : type(shape.dtype == DType::kFloat16    ? CUDA_R_16F
             : shape.dtype == DType::kBFloat16 ? kBFloat16Type
                                               : CUDA_R_32F),
        c(shape.out, rows, shape.n),
        a_is_w(c.transposed),
        a(shape.x, rows, shape.k),
        b(shape.w, shape.n, shape.k),
        m(rows),
        n(shape.n),
        k(shape.k) {
    if (a_is_w) {
      std::swap(a, b);
      std::swap(m, n);
    }
    op_a = a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    op_b = b.transposed ? CUBLAS_OP_N : CUBLAS_OP_T;
  }
};

// Room for the fp32 partial sums of as many splits of K as could pay, up to the 32 MiB that NVIDIA
// recommends. Ragged groups are multiplied one by one and make do with less.
inline size_t workspace_limit(const GemmShape& shape) {
  constexpr double kMebibyte = 1 << 20;
  if (shape.grouping != Grouping::kUniform) return size_t(4 * kMebibyte);
  const double bytes = 4.0 * shape.groups * shape.rows * shape.n * (shape.k / 256);
  return size_t(lesser(kMebibyte + bytes, 32 * kMebibyte));
}

}  // namespace gemm_dispatch::cublas
