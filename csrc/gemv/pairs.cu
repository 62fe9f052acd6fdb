// A decode step in two launches, straight from the router's ids. Every choice of every token
// streams its own weights, so nothing is sorted, and two tokens that share an expert read it twice.
#include "common/launch.cuh"
#include "gemv/decode.cuh"
#include "gemv/gemv.h"
#include "gemv/row_scales.cuh"
#include "gemv/strip_for.cuh"

namespace gemm_dispatch::gemv {
namespace {

constexpr int kMostWarps = 16, kMostChoices = 64;

struct Params : DecodeParams {
  Divisor k_split, col_tiles;
};

struct ActivationParams : Params {
  Divisor top_k;
  Activator activator;
  int admitting_k;  // the second kernel is let in once every block is this far along K
};

// A block is one strip of one pair. Its warps take turns along K.
template <class Strip>
__global__ void __launch_bounds__(32 * Strip::kResidentWarps, 1)
    activation_kernel(const __grid_constant__ ActivationParams params) {
  using T = typename Strip::X;
  __shared__ float2 partial[kMostWarps][kQuads];
  __shared__ RowScales<T, 1> row_scales;

  const GemmShape& shape = params.shape;
  const int warp = warp_index(), stride = params.k_split * Strip::kStep;
  const int pair = int(blockIdx.x) / params.col_tiles, tile = blockIdx.x - pair * params.col_tiles;
  const int token = pair / params.top_k, slot = pair - token * params.top_k;
  const int output = params.activator.output(tile, quad());

  if constexpr (Strip::kNeedsRowScales) row_scales.clear();
  wait_for_previous_kernel();
  const T* x = static_cast<const T*>(params.operands.x) + shape.x.at(token, 0, 0);
  if constexpr (Strip::kNeedsRowScales)
    prefetch_to_l1(x + threadIdx.x * 64, threadIdx.x * 64 < shape.k);
  const int expert = params.choices.expert(token, slot);
  const Column low = params.activator.low(expert, output),
               high = params.activator.high(expert, output);
  const T low_bias = params.fetch_bias<T>(low), high_bias = params.fetch_bias<T>(high);

  Strip strip(shape, params.operands, {token, slot, 1}, low, high);
  if constexpr (Strip::kNeedsRowScales) {
    strip.prefetch(warp * Strip::kStep);
    row_scales.find(x, 0, 1, shape.k);
    strip.use_row_scales(row_scales[0], row_scales[0]);
  }
  const int depth = expert < 0 ? 0 : shape.k;
  GD_KEEP_LOOP
  for (int k = warp * Strip::kStep; k < depth; k += stride) {
    if (k >= params.admitting_k) admit_next_kernel();
    take_step(strip, k, k + stride);
  }
  admit_next_kernel();

  strip.finish();
  const float2 sums{strip.low_sum(0), strip.high_sum(0)};
  if (lane_in_quad() == 0) partial[warp][quad()] = sums;
  __syncthreads();
  if (warp != 0 || lane_in_quad() != 0) return;
  const float weight = expert < 0 ? 0 : params.choices.weight(token, slot);
  float low_total = to_float(low_bias), high_total = to_float(high_bias);
  for (int i = 0; i < params.k_split; ++i) {
    low_total += weight * partial[i][quad()].x;
    high_total += weight * partial[i][quad()].y;
  }
  params.activator.write<T>(params, token, slot, output, low_total, high_total);
}

struct SumParams : Params {
  int slots_at_once;
};

// A block is 8 columns of one token, so that even one token has blocks for every multiprocessor.
// A strip takes two choices: its low columns and row 0 are one's, its high columns and row 1 the
// other's. `k_split` warps share it.
template <class Strip>
__global__ void __launch_bounds__(32 * Strip::kResidentWarps, 1)
    weighted_sum_kernel(const __grid_constant__ SumParams params) {
  using T = typename Strip::X;
  __shared__ float partial[kMostWarps][kQuads];
  __shared__ RowScales<T, kMostChoices> row_scales;

  const GemmShape& shape = params.shape;
  const int top_k = params.choices.shape.top_k;
  const int warp = warp_index(), stride = params.k_split * Strip::kStep;
  const int team = warp / params.k_split, turn = warp - team * params.k_split;
  const int token = int(blockIdx.x) / params.col_tiles;
  const int col = (blockIdx.x - token * params.col_tiles) * kQuads + quad();
  const int side = threadIdx.x % 2;  // which of the two choices this lane weighs

  if constexpr (Strip::kNeedsRowScales) row_scales.clear();
  float total = 0;
  GD_KEEP_LOOP
  for (int slot = 2 * team; slot < top_k; slot += params.slots_at_once) {
    const int expert = slot + side < top_k ? params.choices.expert(token, slot + side) : -1;
    const Column low{__shfl_sync(~0u, expert, 0), col}, high{__shfl_sync(~0u, expert, 1), col};
    Strip strip(shape, params.operands, {token, slot, lesser(top_k - slot, 2)}, low, high);
    int k = turn * Strip::kStep;
    auto weights = strip.fetch(k, k + stride);
    const T bias = params.fetch_bias<T>({turn == 0 ? expert : -1, col});
    const float weight = expert < 0 ? 0 : params.choices.weight(token, slot + side);

    await_previous_kernel();
    if constexpr (Strip::kNeedsRowScales) {
      const T* x = static_cast<const T*>(params.operands.x) + shape.x.at(token, 0, 0);
      if (slot == 2 * team) row_scales.find(x, shape.x.row, top_k, shape.k);
      strip.use_row_scales(row_scales[slot], row_scales[lesser(slot + 1, top_k - 1)]);
    }
    if (low.group < 0 && high.group < 0) continue;
    GD_KEEP_LOOP
    for (;;) {
      strip.accumulate(weights, k);
      k += stride;
      if (k >= shape.k) break;
      weights = strip.fetch(k, k + stride);
    }
    strip.finish();
    const float low_sum = strip.low_sum(0), high_sum = __shfl_sync(~0u, strip.high_sum(1), 0, 4);
    if (expert >= 0) total += weight * ((side ? high_sum : low_sum) + to_float(bias));
  }

  total += __shfl_xor_sync(~0u, total, 1);
  if (lane_in_quad() == 0) partial[warp][quad()] = total;
  __syncthreads();
  if (warp != 0 || lane_in_quad() != 0) return;
  for (int i = 1; i < blockDim.x / 32; ++i) total += partial[i][quad()];
  params.out<T>(token, 0, col) = round_to<T>(total);
}

template <class KernelParams>
class PairPlan final : public Plan {
 public:
  PairPlan(void (*kernel)(KernelParams), int blocks, int warps, const KernelParams& params)
      : launch_(reinterpret_cast<const void*>(kernel), 32 * warps),
        params_(params),
        blocks_(blocks) {
    divide_l1(reinterpret_cast<const void*>(kernel), 14);
  }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    KernelParams params = params_;
    params.bind(operands);
    launch_(blocks_, stream, params);
  }

 private:
  Launch launch_;
  KernelParams params_;
  int blocks_;
};

Params params_of(const GemmShape& shape, moe::ChoicesShape choices, int k_split, int tile_cols) {
  if (k_split < 1 || k_split > kMostWarps) {
    throw std::invalid_argument("gemv cannot split K " + std::to_string(k_split) + " ways");
  }
  return {{shape, {}, {choices}}, Divisor(k_split), Divisor(ceil_div(shape.n, tile_cols))};
}

}  // namespace

std::unique_ptr<Plan> plan_pairs(const GemmShape& shape, moe::Activation activation,
                                 moe::ChoicesShape choices, int k_split, bool admits_late) {
  return with_decode_strip(shape, [&](auto kind) -> std::unique_ptr<Plan> {
    using Strip = typename decltype(kind)::Type;
    const ActivationParams params{params_of(shape, choices, k_split, Strip::kCols),
                                  Divisor(choices.top_k),
                                  {activation, shape.n},
                                  admits_late ? shape.k - k_split * Strip::kStep : 0};
    const int blocks = choices.tokens * choices.top_k * params.col_tiles;
    return std::make_unique<PairPlan<ActivationParams>>(activation_kernel<Strip>, blocks, k_split,
                                                        params);
  });
}

std::unique_ptr<Plan> plan_weighted_sum(const GemmShape& shape, moe::ChoicesShape choices,
                                        int k_split) {
  const Params common = params_of(shape, choices, k_split, kQuads);
  if (choices.top_k > kMostChoices) throw std::invalid_argument("too many choices for gemv");
  // Every team has choices, and so every warp waits.
  const int strips = ceil_div(choices.top_k, 2), rounds = ceil_div(strips, kMostWarps / k_split);
  const int teams = ceil_div(strips, rounds);
  return with_decode_strip(shape, [&](auto kind) -> std::unique_ptr<Plan> {
    using Strip = typename decltype(kind)::Type;
    return std::make_unique<PairPlan<SumParams>>(weighted_sum_kernel<Strip>,
                                                 choices.tokens * common.col_tiles, teams * k_split,
                                                 SumParams{common, 2 * teams});
  });
}

}  // namespace gemm_dispatch::gemv
