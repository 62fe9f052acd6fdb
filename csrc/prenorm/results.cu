#include "prenorm/results.cuh"

namespace gemm_dispatch::prenorm {
namespace {

constexpr int kThreads = 1024;

struct Params {
  const float* shares;  // [part, way, output]
  Results results;
  int outputs, ways, blocks_per_part;
  int sharers;  // threads that take turns at one output's ways
};

__global__ void __launch_bounds__(kThreads)
    tf32_hc_prenorm_gemm_sum_kernel(const __grid_constant__ Params params) {
  __shared__ float subtotals[kThreads];
  const int width = kThreads / params.sharers, turn = threadIdx.x / width;
  const int part = blockIdx.x / params.blocks_per_part, cols = params.results.n + 1;
  const int output = blockIdx.x % params.blocks_per_part * width + threadIdx.x % width;
  const float* shares = params.shares + int64_t(part) * params.ways * params.outputs + output;
  float& result = params.results.at(part, output / cols, output % cols);

  await_previous_kernel();
  float total = 0;
  if (output < params.outputs) {
    constexpr int kAtOnce = 8;
    for (int first = turn; first < params.ways; first += kAtOnce * params.sharers) {
      GD_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t way = first + i * params.sharers;
        total += way < params.ways ? __ldcg(shares + way * params.outputs) : 0.f;
      }
    }
  }
  subtotals[threadIdx.x] = total;
  __syncthreads();
  if (turn > 0 || output >= params.outputs) return;
  for (int other = 1; other < params.sharers; ++other) {
    total += subtotals[other * width + threadIdx.x];
  }
  result = total;
}

}  // namespace

ShareAdder::ShareAdder(const GemmShape& shape, int ways)
    : launch_(reinterpret_cast<const void*>(tf32_hc_prenorm_gemm_sum_kernel), kThreads),
      parts_(shape.groups),
      ways_(ways),
      n_(shape.n),
      outputs_(int64_t(shape.rows) * (shape.n + 1)) {}

void ShareAdder::launch(const void* scratch, const Results& results, cudaStream_t stream) const {
  const int sharers = ways_ > 64 ? 16 : ways_ > 8 ? 8 : 1;
  const int blocks = ceil_div(int(outputs_), kThreads / sharers);
  launch_(
      parts_ * blocks, stream,
      Params{static_cast<const float*>(scratch), results, int(outputs_), ways_, blocks, sharers});
}

}  // namespace gemm_dispatch::prenorm
