// The steps of a layer that stream over rows: gather, activate and combine.
#include <type_traits>

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "moe/gate.h"
#include "moe/steps.h"
#include "moe/terms.cuh"

namespace gemm_dispatch::moe {
namespace {

constexpr int kThreads = 128;

// A block takes kThreads packs of one row.
class Grid {
 public:
  Grid(int rows, int cols, int pack)
      : cols(cols), rows_(rows), pack_(pack), per_row_(ceil_div(cols, kThreads * pack)) {
    if (int64_t(rows) * per_row_ > INT32_MAX) throw std::length_error("a chunk is too large");
  }

  int blocks() const { return rows_ * per_row_; }
  __device__ int row() const { return int(blockIdx.x) / per_row_; }
  __device__ int col() const {
    return ((blockIdx.x - row() * per_row_) * kThreads + threadIdx.x) * pack_;
  }

  int cols;

 private:
  int rows_, pack_;
  Divisor per_row_;
};

template <class Params>
Launch launch_of(void (*kernel)(Params)) {
  return Launch(reinterpret_cast<const void*>(kernel), kThreads);
}

struct GatherParams {
  Grid grid;
  TokenLayout layout;
  const void* hidden;
  const int* row_tokens;
  const float* row_weights;
  void* rows;
};

template <class P>
__global__ void __launch_bounds__(kThreads) gather_kernel(GatherParams p) {
  await_previous_kernel();
  const int64_t row = p.grid.row(), col = p.grid.col();
  if (col >= p.grid.cols) return;
  const P token = P::load(p.hidden, p.row_tokens[row] * p.layout.row + col * p.layout.col);
  const auto weighted = [&](int i) { return token[i] * p.row_weights[row]; };
  (p.row_weights ? P::of(weighted) : token).store(p.rows, row * p.grid.cols + col);
}

struct ActivateParams {
  Grid grid;
  Activation activation;
  Gate gate;
  Mask mask;
  Divisor lanes;  // the grid's rows for each buffer, which take its valid rows in turn
  const void* projected;
  void* activated;
};

template <class P>
__device__ __forceinline__ void activate_pack(const ActivateParams& p, int64_t start, int col) {
  using T = typename P::Element;
  const auto gated = [&](float gate, float up) {  // 16 bits hide a Gate's error
    return std::is_same_v<T, float> ? exact_gate(p.activation, gate, up) : p.gate(gate, up);
  };
  P result;
  if (p.activation.gating == Gating::kNone) {
    const P x = P::load(p.projected, start + col);
    result = P::of([&](int i) { return relu_squared(x[i]); });
  } else if (p.activation.gating == Gating::kInterleaved) {
    const int64_t first = 2 * (start + col);
    const P packs[] = {P::load(p.projected, first), P::load(p.projected, first + P::kSize)};
    const auto at = [&](int i) { return packs[i / P::kSize][i % P::kSize]; };
    result = P::of([&](int i) { return gated(at(2 * i), at(2 * i + 1)); });
  } else {
    const int64_t first = 2 * start + col;
    const P gates = P::load(p.projected, first), ups = P::load(p.projected, first + p.grid.cols);
    result = P::of([&](int i) { return gated(gates[i], ups[i]); });
  }
  result.store(p.activated, start + col);
}

template <class P>
__global__ void __launch_bounds__(kThreads) activate_kernel(ActivateParams p) {
  const int buffer = p.grid.row() / p.lanes, col = p.grid.col();
  await_previous_kernel();
  if (col >= p.grid.cols) return;
  const int count = p.mask.counts ? min(p.mask.counts[buffer], p.mask.capacity) : 1;
  GD_KEEP_LOOP
  for (int row = p.grid.row() - buffer * p.lanes; row < count; row += p.lanes)
    activate_pack<P>(p, (int64_t(buffer) * p.mask.capacity + row) * p.grid.cols, col);
}

struct CombineParams {
  Grid grid;
  TokenLayout layout;
  Choices choices;
  const void* rows;
  const int* pair_rows;
  void* out;
};

// kBatch of a token's rows are in flight at once. The launch bounds grant the registers for that.
template <class P, int kBatch>
__global__ void __launch_bounds__(kThreads, kBatch > 4 ? 5 : 8) combine_kernel(CombineParams p) {
  __shared__ Terms<kBatch> terms;
  const int token = p.grid.row(), col = p.grid.col();

  float sums[P::kSize] = {};
  GD_KEEP_LOOP
  for (int first = 0; first < greater(p.choices.shape.top_k, 1); first += kBatch) {
    if (first > 0) __syncthreads();
    if (threadIdx.x < kBatch)
      terms.set(threadIdx.x, p.choices, p.pair_rows, token, first + threadIdx.x);
    __syncthreads();
    if (first == 0) await_previous_kernel();  // a GEMM, which writes only the rows
    terms.template add_to<P>(sums, p.rows, col, p.grid.cols);
  }

  const P result = P::of([&](int i) { return sums[i]; });
  if (col < p.grid.cols) result.store(p.out, token * p.layout.row + col * p.layout.col);
}

}  // namespace

Gather plan_gather(DType dtype, int rows, int cols, TokenLayout layout) {
  return with_pack(dtype, cols, layout, [&](auto pack) -> Gather {
    const Grid grid(rows, cols, pack.kSize);
    const Launch launch = launch_of(gather_kernel<decltype(pack)>);
    return [=](cudaStream_t stream, const void* hidden, const int* row_tokens,
               const float* row_weights, void* gathered) {
      launch(grid.blocks(), stream,
             GatherParams{grid, layout, hidden, row_tokens, row_weights, gathered});
    };
  });
}

Activate plan_activate(DType dtype, int rows, int capacity, int cols, Activation activation) {
  constexpr int kMostLanes = 64;  // a block for every row would mostly start only to leave
  const Divisor lanes(lesser(capacity, kMostLanes)), buffer_rows(capacity);
  return with_pack(dtype, cols, {cols, 1, true}, [&](auto pack) -> Activate {
    const Grid grid(rows / capacity * lanes, cols, pack.kSize);
    const Gate gate(activation);
    const Launch launch = launch_of(activate_kernel<decltype(pack)>);
    return [=](cudaStream_t stream, const void* projected, const int* counts, void* activated) {
      launch(grid.blocks(), stream,
             ActivateParams{
                 grid, activation, gate, {counts, buffer_rows}, lanes, projected, activated});
    };
  });
}

Combine plan_combine(DType dtype, ChoicesShape shape, int cols, TokenLayout layout) {
  return with_pack(dtype, cols, layout, [&](auto pack) -> Combine {
    using P = decltype(pack);
    const Grid grid(shape.tokens, cols, P::kSize);
    // A larger batch than a token needs would cost registers, and so blocks in flight.
    const Launch launch = launch_of(shape.top_k <= 4   ? combine_kernel<P, 4>
                                    : shape.top_k <= 8 ? combine_kernel<P, 8>
                                                       : combine_kernel<P, 12>);
    return [=](cudaStream_t stream, const void* rows, const void* weights, const int* pair_rows,
               void* out) {
      const Choices choices{shape, nullptr, weights, nullptr};
      launch(grid.blocks(), stream, CombineParams{grid, layout, choices, rows, pair_rows, out});
    };
  });
}

}  // namespace gemm_dispatch::moe
