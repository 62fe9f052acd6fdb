// A span is the values that share a scale: a row, or up to 128 of one in fp8_block. A team of
// threads takes each, and keeps it in registers between finding its scale and applying it.
#include "quant/quantize.h"

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "quant/narrow.cuh"

namespace gemm_dispatch::quant {
namespace {

// A team is a power of two of a warp's lanes, in a block of kThreads, or else a whole block.
constexpr int kWarp = 32, kThreads = 256, kLargestTeam = 1024;

struct Spans {
  int count, length;  // a row's last may be shorter
  Divisor per_row, capacity;
  bool has_power_scales, is_settled;
};

struct Params {
  Spans spans;
  Divisor team_size;
  int teams_per_block, cols;
  TokenLayout layout;
  const void* x;
  const int *counts, *row_tokens;
  uint8_t* values;
  float* scales;
};

// Magnitudes are compared as integers, which puts a NaN above everything; fmax would drop it.
template <class P>
class LargestMagnitude {
  using T = typename P::Element;

 public:
  __device__ __forceinline__ void include(const P& pack) {
    uint32_t words[ceil_div(sizeof pack, sizeof(uint32_t))] = {};
    memcpy(words, &pack, sizeof pack);
    GD_UNROLL
    for (const uint32_t word : words) {
      bits_ = sizeof(T) == 2 ? __vmaxu2(bits_, word & 0x7fff7fff) : max(bits_, word & 0x7fffffff);
    }
  }

  // Every thread of the block calls this.
  __device__ __forceinline__ float of_team(int team_size) const {
    uint32_t bits = sizeof(T) == 2 ? larger_half(bits_) : bits_;
    bits = of_lanes(bits, team_size);
    if (team_size > kWarp) {
      __shared__ uint32_t of_warps[kLargestTeam / kWarp];
      const int lane = threadIdx.x % kWarp;
      if (lane == 0) of_warps[threadIdx.x / kWarp] = bits;
      __syncthreads();
      bits = of_lanes(lane * kWarp < team_size ? of_warps[lane] : 0, kWarp);
    }
    T largest;
    memcpy(static_cast<void*>(&largest), &bits, sizeof largest);
    return to_float(largest);
  }

 private:
  __device__ __forceinline__ static uint32_t of_lanes(uint32_t bits, int lanes) {
#if __CUDA_ARCH__ >= 800
    if (lanes >= kWarp) return __reduce_max_sync(~0u, bits);
#endif
    GD_UNROLL
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance < lanes) bits = max(bits, __shfl_xor_sync(~0u, bits, distance));
    }
    return bits;
  }

  uint32_t bits_ = 0;  // two running maxima if T has 16 bits
};

// `pack[i]`, by way of whole words. Otherwise each half of a held word takes a register of its own.
template <class P>
__device__ __forceinline__ float element(const P& pack, int i) {
  if constexpr (P::kSize == 8) {
    const uint32_t words[] = {pack.bits.x, pack.bits.y, pack.bits.z, pack.bits.w};
    return half_of<typename P::Element>(words[i / 2], i % 2);
  } else {
    return pack[i];
  }
}

template <Format kFormat, class P>
__device__ __forceinline__ void store_encoded(const P& pack, float factor, uint8_t* values) {
  const auto pair = [&](int i) {
    return encode<kFormat>(element(pack, i) * factor, element(pack, i + 1) * factor);
  };
  const auto word = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
  if constexpr (P::kSize == 8) {
    *reinterpret_cast<uint2*>(values) = {word(0), word(4)};
  } else if constexpr (P::kSize == 4) {
    *reinterpret_cast<uint32_t*>(values) = word(0);
  } else {
    *values = uint8_t(encode<kFormat>(pack[0] * factor, 0));
  }
}

// Each thread holds kHeld packs, a team's width apart. Unless the span fits in those, the rest
// is read twice.
template <Format kFormat, class P, int kHeld, bool kFits>
__global__ void __launch_bounds__(kLargestTeam) quantize_kernel(const Params p) {
  const int team = int(threadIdx.x) / p.team_size, member = threadIdx.x - team * p.team_size;
  const int span = blockIdx.x * p.teams_per_block + team;
  const int row = span / p.spans.per_row, start = (span - row * p.spans.per_row) * p.spans.length;
  const int first = start + member * P::kSize;
  const int left = span < p.spans.count ? min(p.spans.length, p.cols - start) - (first - start) : 0;
  const int64_t step = P::kSize == 1 ? p.layout.col : 1;
  const auto* x = static_cast<const typename P::Element*>(p.x) + row * p.layout.row + first * step;
  uint8_t* values = p.values + int64_t(row) * p.cols + first;
  const int width = p.team_size * P::kSize;
  const auto for_each_unheld = [&](auto visit) {
    if constexpr (!kFits) {
      GD_KEEP_LOOP
      for (int64_t at = kHeld * width; at < left; at += width) visit(P::load(x, at * step), at);
    }
  };
  // The branch also keeps the arithmetic above from being scheduled after the wait.
  if (__all_sync(~0u, left <= 0) && p.team_size <= kWarp) return;
  if (!p.spans.is_settled) wait_for_previous_kernel();
  admit_next_kernel();
  if (span < p.spans.count && Mask{p.counts, p.spans.capacity}.skips(row)) return;  // as a team
  if (p.row_tokens && left > 0) x += (p.row_tokens[row] - row) * p.layout.row;

  P held[kHeld] = {};
  GD_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (i * width < left) held[i] = P::load(x, i * width * step);
  }
  LargestMagnitude<P> largest;
  GD_UNROLL
  for (const P& pack : held) largest.include(pack);
  for_each_unheld([&](const P& pack, int64_t) { largest.include(pack); });

  const float scale =
      activation_scale(kFormat, largest.of_team(p.team_size), p.spans.has_power_scales);
  const float factor = __frcp_rn(scale);
  if (member == 0 && left > 0) p.scales[span] = scale;

  const auto store = [&](const P& pack, int64_t at) {
    store_encoded<kFormat>(pack, factor, values + at);
  };
  GD_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (i * width < left) store(held[i], i * width);
  }
  for_each_unheld(store);
  // So that whatever waits for this kernel has waited for that one.
  if (p.spans.is_settled) wait_for_previous_kernel();
}

int team_size_for(int wanted) {
  if (wanted > kWarp) return lesser(ceil_div(wanted, kWarp) * kWarp, kLargestTeam);
  int size = 1;
  while (size < wanted) size *= 2;
  return size;
}

template <Format kFormat, class P, int kHeld, bool kFits = true>
Quantize plan_holding(Spans spans, int cols, TokenLayout layout) {
  const Divisor team_size(team_size_for(ceil_div(spans.length, kHeld * P::kSize)));
  const int teams = team_size > kWarp ? 1 : kThreads / int(team_size);
  const int blocks = ceil_div(spans.count, teams);
  const Launch launch(reinterpret_cast<const void*>(quantize_kernel<kFormat, P, kHeld, kFits>),
                      teams * team_size);
  return [=](cudaStream_t stream, const void* x, const int* counts, const int* row_tokens,
             uint8_t* values, float* scales) {
    launch(blocks, stream,
           Params{spans, team_size, teams, cols, layout, x, counts, row_tokens, values, scales});
  };
}

template <Format kFormat>
Quantize plan_format(bool has_power_scales, DType dtype, int rows, int capacity, int cols,
                     TokenLayout layout, bool is_settled) {
  const int length = kFormat == Format::kFp8Block ? lesser(cols, kFp8Block) : cols;
  const int per_row = ceil_div(cols, length);
  if (int64_t(rows) * per_row > INT32_MAX - kThreads) {
    throw std::length_error("the activations would have more than 2^31 scales");
  }
  const Spans spans{rows * per_row,    length,           Divisor(per_row),
                    Divisor(capacity), has_power_scales, is_settled};

  return with_pack(dtype, cols, layout, [&](auto pack) {
    using P = decltype(pack);
    constexpr bool kIsVector = P::kSize > 1;
    if constexpr (kIsVector) {
      // A small call waits on its threads' instructions rather than on memory, so it spreads out.
      constexpr int kFewPacks = 1 << 16;
      if (int64_t(rows) * cols / P::kSize <= kFewPacks && length / P::kSize <= kLargestTeam) {
        return plan_holding<kFormat, P, 1>(spans, cols, layout);
      }
    }
    // With any more, a team on 128 values would read less than a cache line at a time.
    constexpr int kHeld = kIsVector && kFormat == Format::kFp8Block ? 2 : 4;
    if constexpr (kFormat != Format::kFp8Block) {
      const bool fits = length <= kLargestTeam * kHeld * P::kSize;
      if (!fits) return plan_holding<kFormat, P, kHeld, false>(spans, cols, layout);
    }
    return plan_holding<kFormat, P, kHeld>(spans, cols, layout);
  });
}

}  // namespace

Quantize plan_quantize(Quantization to, DType dtype, int rows, int capacity, int cols,
                       TokenLayout x, bool is_settled) {
  const auto plan = to.format == Format::kFp8Block ? plan_format<Format::kFp8Block>
                    : to.format == Format::kFp8    ? plan_format<Format::kFp8>
                    : to.format == Format::kInt8   ? plan_format<Format::kInt8>
                                                   : nullptr;
  if (!plan) throw std::invalid_argument("activations are quantised only to 8-bit formats");
  return plan(to.has_power_scales, dtype, rows, capacity, cols, x, is_settled);
}

}  // namespace gemm_dispatch::quant
