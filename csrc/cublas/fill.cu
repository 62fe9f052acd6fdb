#include "cublas/fill.h"

namespace gemm_dispatch::cublas {
namespace {

constexpr int kThreads = 256, kRowsPerBlock = 16, kMaxGridSide = 65535;

template <class Bits>
__global__ void fill_kernel(const GemmShape shape, int groups, int rows, const Bits* bias,
                            Bits* out) {
  const int64_t col = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (col >= shape.n) return;
  for (int64_t group = blockIdx.z; group < groups; group += gridDim.z) {
    const Bits value = bias ? bias[shape.bias.at(group, 0, col)] : Bits(0);
    for (int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
      out[shape.out.at(group, row, col)] = value;
    }
  }
}

template <class Bits>
void fill_as(const GemmShape& shape, int groups, int rows, const void* bias, void* out,
             cudaStream_t stream) {
  const dim3 grid(ceil_div(shape.n, kThreads), lesser(ceil_div(rows, kRowsPerBlock), kMaxGridSide),
                  lesser(groups, kMaxGridSide));
  fill_kernel<<<grid, kThreads, 0, stream>>>(shape, groups, rows, static_cast<const Bits*>(bias),
                                             static_cast<Bits*>(out));
  check(cudaGetLastError(), "filling the output");
}

}  // namespace

void fill(const GemmShape& shape, int groups, int rows, const void* bias, void* out,
          cudaStream_t stream) {
  const auto launch = shape.dtype == DType::kFloat32 ? fill_as<uint32_t> : fill_as<uint16_t>;
  launch(shape, groups, rows, bias, out, stream);
}

}  // namespace gemm_dispatch::cublas
