// A decode step that reads each expert once, however many tokens chose it. One block stays on each
// multiprocessor, and takes an equal share of the strips. It lays their steps end to end and gives
// each warp an equal run, so all finish together:
//
//   strips  |      0      |      1      |      2      |
//   warps   |   0   |   1   |   2   |   3   |   4   | ...
#include "gemv/visits.cuh"

#include "common/launch.cuh"
#include "gemv/decode.cuh"
#include "gemv/gemv.h"
#include "gemv/strip_for.cuh"

namespace gemm_dispatch::gemv {
namespace {

constexpr int kThreads = Visits::kThreads, kWarps = kThreads / 32;
constexpr int kRows = Visits::kMostRows, kCols = 2 * kQuads;
constexpr int kBatch = 128;  // the strips whose sums a block holds at a time
static_assert(kBatch >= Visits::kMostPairs);

struct Params : DecodeParams {
  Divisor tokens, top_k, steps, col_tiles;
};

struct Shared {
  // A warp's part of a strip lies at the sum of their numbers, which no other part has.
  float parts[kBatch + kWarps][kRows][kCols];
  uint8_t first_parts[kBatch], last_parts[kBatch];
  Visits visits;

  // Adds one row of a strip to `sums`, which are of columns that lie kApart.
  template <int kApart, int kCount>
  __device__ __forceinline__ void add(int strip, int row, int col, float (&sums)[kCount]) const {
    GD_KEEP_LOOP
    for (int part = first_parts[strip], last = last_parts[strip]; part <= last; ++part) {
      GD_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] += parts[part][row][col + i * kApart];
    }
  }

  // Each lane points its strip at the row that its quad loads, wherever that lies.
  __device__ __forceinline__ Rows rows_of(Visit visit) const {
    const Visits::Pair pair = visits.pair(visit, lesser<int>(quad(), visit.rows - 1));
    return {pair.token, pair.slot - quad(), visit.rows};
  }
};

__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(16) unsigned char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// This block's, of `count` things.
struct Share {
  int first, end;

  __device__ __forceinline__ explicit Share(int count) {
    const int least = count / gridDim.x, extra = count % gridDim.x, block = blockIdx.x;
    first = block * least + lesser(block, extra), end = first + least + (block < extra);
  }
};

// Leaves the sums of `count` strips in shared memory. Each is made as the one before it begins, so
// that L2 can start on it.
template <class StripAt>
__device__ __forceinline__ void multiply(const Params& params, int count, StripAt strip_at) {
  using Strip = decltype(strip_at(0));
  Shared& shared = shared_memory();
  const int warp = warp_index(), steps = params.steps, run = ceil_div(count * steps, kWarps);
  int left = lesser(run, count * steps - warp * run);
  int index = warp * run / params.steps, step = warp * run - index * steps;
  if (left > 0) {
    Strip next = strip_at(index);
    next.prefetch(step * Strip::kStep);
    wait_for_previous_kernel();
    GD_KEEP_LOOP
    for (; left > 0; ++index, step = 0) {
      Strip strip = next;
      const int end = lesser(step + left, steps);
      if (step == 0) shared.first_parts[index] = index + warp;
      if (end == steps) shared.last_parts[index] = index + warp;
      if ((left -= end - step) > 0) {
        next = strip_at(index + 1);
        next.prefetch(0);
      }
      GD_KEEP_LOOP
      for (; step < end; ++step) {
        const int k = step * Strip::kStep;
        take_step(strip, k, step + 1 < end ? k + Strip::kStep : params.shape.k);
      }
      strip.finish();
      strip.write(shared.parts[index + warp]);
    }
  }
  __syncthreads();
}

struct ActivationParams : Params {
  Activator activator;
};

// A second kernel that goes by pairs loads their rows too, beside the valid ones'.
template <class T>
__device__ __forceinline__ void zero_invalid_pairs(const ActivationParams& params) {
  GD_KEEP_LOOP
  for (int pair = blockIdx.x; pair < params.tokens * params.top_k; pair += gridDim.x) {
    if (shared_memory().visits.places[pair].visit >= 0) continue;
    const int token = pair / params.top_k, slot = pair - token * params.top_k;
    GD_KEEP_LOOP
    for (int col = threadIdx.x; col < params.activator.outputs(params.shape.n); col += kThreads)
      params.out<T>(token, slot, col) = round_to<T>(0.f);
  }
}

// Strips are numbered along a visit's columns, and then by visit.
template <class Strip>
__global__ void __launch_bounds__(kThreads, 1)
    visit_activation_kernel(const __grid_constant__ ActivationParams params) {
  using T = typename Strip::X;
  Shared& shared = shared_memory();
  const Activator& activator = params.activator;
  const auto visit_of = [&](int strip) { return shared.visits.at[strip / params.col_tiles]; };
  const auto tile_of = [&](int strip) {
    return strip - strip / params.col_tiles * params.col_tiles;
  };

  await_previous_kernel();
  const Share share(shared.visits.find(params.choices, params.top_k) * params.col_tiles);
  GD_KEEP_LOOP
  for (int first = share.first; first < share.end; first += kBatch) {
    const int count = lesser(share.end - first, kBatch);
    multiply(params, count, [&](int index) {
      const Visit visit = visit_of(first + index);
      const int output = activator.output(tile_of(first + index), quad());
      return Strip(params.shape, params.operands, shared.rows_of(visit),
                   activator.low(visit.expert, output), activator.high(visit.expert, output));
    });

    GD_KEEP_LOOP
    for (int index = threadIdx.x / kQuads; index < count; index += kThreads / kQuads) {
      const Visit visit = visit_of(first + index);
      const int col = threadIdx.x % kQuads, output = activator.output(tile_of(first + index), col);
      const T low_bias = params.fetch_bias<T>(activator.low(visit.expert, output));
      const T high_bias = params.fetch_bias<T>(activator.high(visit.expert, output));
      GD_KEEP_LOOP
      for (int row = 0; row < visit.rows; ++row) {
        const Visits::Pair pair = shared.visits.pair(visit, row);
        float sums[2] = {};
        shared.add<kQuads>(index, row, col, sums);
        activator.write<T>(params, pair.token, pair.slot, output,
                           pair.weight * sums[0] + to_float(low_bias),
                           pair.weight * sums[1] + to_float(high_bias));
      }
    }
    __syncthreads();
  }
  zero_invalid_pairs<T>(params);
}

// A warp adds up 16 columns of a token: a quad takes a choice, and a lane four columns. The strips
// of those columns begin at `first_strip`.
template <class T>
__device__ __forceinline__ void combine(const Params& params, int token, int first_col,
                                        int first_strip) {
  const Shared& shared = shared_memory();
  const int own = 4 * lane_in_quad(), col = first_col + own;
  float totals[4] = {};
  GD_KEEP_LOOP
  for (int slot = quad(); slot < params.top_k; slot += kQuads) {
    const Visits::Place place = shared.visits.places[token * params.top_k + slot];
    if (place.visit < 0) continue;
    const Visit visit = shared.visits.at[place.visit];
    float sums[4];
    GD_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = to_float(params.fetch_bias<T>({visit.expert, col + i}));
    shared.add<1>(first_strip + place.visit, place.row, own, sums);
    GD_UNROLL
    for (int i = 0; i < 4; ++i) totals[i] += shared.visits.pair(visit, place.row).weight * sums[i];
  }
  GD_UNROLL
  for (int i = 0; i < 4; ++i) {
    for (const int apart : {4, 8, 16}) totals[i] += __shfl_xor_sync(~0u, totals[i], apart);
    if (quad() == i) params.out<T>(token, 0, col + i) = round_to<T>(totals[i]);
  }
}

// A block owns its columns in every visit, so it can finish them.
template <class Strip>
__global__ void __launch_bounds__(kThreads, 1)
    visit_sum_kernel(const __grid_constant__ Params params) {
  Shared& shared = shared_memory();
  const int visits = shared.visits.find(params.choices, params.top_k);
  const int most_tiles = kBatch / greater(visits, 1);
  const float per_visit = __frcp_rn(visits);  // divides so small an index exactly
  const Share share(params.col_tiles);
  GD_KEEP_LOOP
  for (int first = share.first; first < share.end; first += most_tiles) {
    const int tiles = lesser(share.end - first, most_tiles);
    multiply(params, tiles * visits, [&](int index) {
      const int tile = int((index + 0.5f) * per_visit), low = (first + tile) * kCols + quad();
      const Visit visit = shared.visits.at[index - tile * visits];
      return Strip(params.shape, params.operands, shared.rows_of(visit), {visit.expert, low},
                   {visit.expert, low + kQuads});
    });

    await_previous_kernel();
    GD_KEEP_LOOP
    for (int i = warp_index(); i < tiles * params.tokens; i += kWarps) {
      const int tile = i / params.tokens;
      combine<typename Strip::X>(params, i - tile * params.tokens, (first + tile) * kCols,
                                 tile * visits);
    }
    __syncthreads();
  }
}

template <class KernelParams>
class VisitPlan final : public Plan {
 public:
  VisitPlan(void (*kernel)(KernelParams), int most_blocks, const KernelParams& params)
      : launch_({reinterpret_cast<const void*>(kernel), kThreads, sizeof(Shared)},
                params.shape.device),
        params_(params),
        most_blocks_(most_blocks) {
    divide_l1(reinterpret_cast<const void*>(kernel), 40);
  }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    KernelParams params = params_;
    params.bind(operands);
    launch_(launch_.clusters(stream, most_blocks_), stream, params);
  }

 private:
  PersistentLaunch launch_;
  KernelParams params_;
  int most_blocks_;
};

template <class Strip>
Params params_of(const GemmShape& shape, moe::ChoicesShape choices) {
  static_assert(Strip::kRows == kRows && Strip::kCols == kCols);
  if (choices.tokens * choices.top_k > Visits::kMostPairs ||
      choices.experts > Visits::kMostExperts) {
    throw std::invalid_argument("too many pairs or experts for gemv");
  }
  return {{shape, {}, {choices}},
          Divisor(choices.tokens),
          Divisor(choices.top_k),
          Divisor(ceil_div(shape.k, Strip::kStep)),
          Divisor(shape.n / kCols)};
}

}  // namespace

std::unique_ptr<Plan> plan_visits(const GemmShape& shape, moe::Activation activation,
                                  moe::ChoicesShape choices) {
  return with_packed_strip<false>(shape, [&](auto kind) -> std::unique_ptr<Plan> {
    using Strip = typename decltype(kind)::Type;
    const ActivationParams params{params_of<Strip>(shape, choices), {activation, shape.n}};
    const int most_strips = choices.tokens * choices.top_k * params.col_tiles;
    return std::make_unique<VisitPlan<ActivationParams>>(visit_activation_kernel<Strip>,
                                                         most_strips, params);
  });
}

std::unique_ptr<Plan> plan_visited_sum(const GemmShape& shape, moe::ChoicesShape choices) {
  return with_packed_strip<false>(shape, [&](auto kind) -> std::unique_ptr<Plan> {
    using Strip = typename decltype(kind)::Type;
    const Params params = params_of<Strip>(shape, choices);
    return std::make_unique<VisitPlan<Params>>(visit_sum_kernel<Strip>, params.col_tiles, params);
  });
}

}  // namespace gemm_dispatch::gemv
