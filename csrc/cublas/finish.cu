#include "cublas/finish.h"

#include "common/device.cuh"
#include "common/loading.h"

namespace gemm_dispatch::cublas {
namespace {

constexpr int kThreads = 256, kRowsPerBlock = 16, kMaxGridSide = 65535;

template <class T>
__global__ void finish_kernel(const GemmShape shape, int groups, int rows, const float* sums,
                              const T* bias, T* out) {
  const int64_t col = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (col >= shape.n) return;
  for (int64_t group = blockIdx.z; group < groups; group += gridDim.z) {
    const float offset = bias ? to_float(bias[shape.bias.at(group, 0, col)]) : 0.f;
    for (int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
      const float sum = sums ? sums[(group * rows + row) * shape.n + col] : 0.f;
      out[shape.out.at(group, row, col)] = round_to<T>(sum + offset);
    }
  }
}

template <class T>
void finish_as(const GemmShape& shape, int groups, int rows, const float* sums, const void* bias,
               void* out, cudaStream_t stream) {
  const dim3 grid(ceil_div(shape.n, kThreads), lesser(ceil_div(rows, kRowsPerBlock), kMaxGridSide),
                  lesser(groups, kMaxGridSide));
  load_kernel(finish_kernel<T>);
  finish_kernel<<<grid, kThreads, 0, stream>>>(shape, groups, rows, sums,
                                               static_cast<const T*>(bias), static_cast<T*>(out));
  check(cudaGetLastError(), "finishing the output");
}

}  // namespace

void finish(const GemmShape& shape, int groups, int rows, const float* sums, const void* bias,
            void* out, cudaStream_t stream) {
  const auto launch = shape.dtype == DType::kFloat16    ? finish_as<__half>
                      : shape.dtype == DType::kBFloat16 ? finish_as<BFloat16>
                                                        : finish_as<float>;
  launch(shape, groups, rows, sums, bias, out, stream);
}

}  // namespace gemm_dispatch::cublas
