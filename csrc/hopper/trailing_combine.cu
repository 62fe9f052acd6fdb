// The combine that runs beside the second GEMM, a panel behind it: see panels.h.
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "hopper/hopper.h"
#include "hopper/panels.h"
#include "moe/terms.cuh"

namespace gemm_dispatch::hopper {
namespace {

// A block takes a few tokens of one panel, and a warp one of them at a time.
constexpr int kTokens = 16, kBatch = 8, kBatches = 2, kThreads = kTokens * kBatches * kBatch;

struct Params {
  Divisor blocks_per_panel;
  int cols;
  int64_t out_stride;
  moe::Choices choices;
  void* rows;
  const int* pair_rows;
  const unsigned* progress;
  void* out;
};

__device__ __forceinline__ void await_panel(const unsigned* word) {
  for (;; __nanosleep(200)) {
    unsigned seen;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
    if (seen == kPanelIsWritten) return;
  }
}

// Drops 128 bytes from L2, which would otherwise still write them to memory.
__device__ __forceinline__ void discard(void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4) trailing_combine_kernel(Params p) {
  using P = Pack<T, kPanelCols / 32>;
  static_assert(kBatch * sizeof(P) == 128, "the lanes that share a line each discard one row's");
  __shared__ moe::Terms<kBatch> terms[kTokens][kBatches];
  const int panel = int(blockIdx.x) / p.blocks_per_panel;
  const int first = (blockIdx.x - panel * p.blocks_per_panel) * kTokens;
  const int tokens = lesser(kTokens, p.choices.shape.tokens - first);
  const int col = panel * kPanelCols + threadIdx.x % 32 * P::kSize, own = threadIdx.x % kBatch;

  const int slot = threadIdx.x % (kBatches * kBatch);
  if (const int token = threadIdx.x / (kBatches * kBatch); token < tokens)
    terms[token][slot / kBatch].set(own, p.choices, p.pair_rows, first + token, slot);
  if ((panel + 1) * kPanelCols >= p.cols) {
    await_previous_kernel();  // so that whatever waits for this kernel has waited for that one
  } else if (threadIdx.x == 0) {
    await_panel(p.progress + panel);
  }
  __syncthreads();

  GD_KEEP_LOOP
  for (int token = threadIdx.x / 32; token < tokens; token += kThreads / 32) {
    float sums[P::kSize] = {};
    GD_KEEP_LOOP
    for (int batch = 0; batch * kBatch < p.choices.shape.top_k; ++batch) {
      terms[token][batch].template add_to<P>(sums, p.rows, col, p.cols);
      __syncwarp();
      if (const int64_t row = terms[token][batch].rows[own]; row >= 0 && col < p.cols)
        discard(static_cast<T*>(p.rows) + row * p.cols + col - own * P::kSize);
    }
    const P result = P::of([&](int i) { return sums[i]; });
    if (col < p.cols) result.store(p.out, (first + token) * p.out_stride + col);
  }
}

}  // namespace

TrailingCombine plan_trailing_combine(DType dtype, moe::ChoicesShape shape, int cols,
                                      int64_t out_stride) {
  if (shape.top_k > kBatches * kBatch) throw std::invalid_argument("too many choices to trail");
  const auto kernel = dtype == DType::kFloat16 ? trailing_combine_kernel<__half>
                                               : trailing_combine_kernel<__nv_bfloat16>;
  const Launch launch(reinterpret_cast<const void*>(kernel), kThreads);
  const Divisor per_panel(ceil_div(shape.tokens, kTokens));
  return [=](cudaStream_t stream, void* rows, const void* weights, const int* pair_rows,
             const unsigned* progress, void* out) {
    const moe::Choices choices{shape, nullptr, weights, nullptr};
    launch(per_panel * ceil_div(cols, kPanelCols), stream,
           Params{per_panel, cols, out_stride, choices, rows, pair_rows, progress, out});
  };
}

}  // namespace gemm_dispatch::hopper
