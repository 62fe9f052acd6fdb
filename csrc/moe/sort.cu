// A stable sort of pairs by expert. Only integer sums go through atomics, so their order is moot.
#include <vector>

#include "common/launch.cuh"
#include "moe/head_start.cuh"
#include "moe/steps.h"

namespace gemm_dispatch::moe {
namespace {

constexpr int kThreads = 1024;
constexpr int kWindow = kThreads;  // the buckets that a block counts at a time

struct Params {
  Choices choices;
  Divisor top_k;
  int pairs;
  int *counts, *row_tokens, *pair_rows;
  float* row_weights;
  int* valid;
  uint16_t* histograms;
  HeadStart head_start;
  const char* w13;

  // A launch's last blocks do only this. Returns whether this is one of them.
  __device__ bool gave_head_start(int pass) const {
    const int block = int(blockIdx.x + head_start.blocks - gridDim.x);
    if (block < 0) return false;
    await_previous_kernel();
    give_head_start(head_start, w13, choices, pass, block);
    return true;
  }

  // A bucket is an expert, or `experts` for the invalid ids.
  __device__ int buckets() const { return choices.shape.experts + 1; }

  __device__ int bucket_of(int pair) const {
    const int token = pair / top_k, expert = choices.expert(token, pair - token * top_k);
    return expert < 0 ? choices.shape.experts : expert;
  }

  __device__ void place(int pair, int bucket, int row) const {
    const int token = pair / top_k;
    row_tokens[row] = token;
    if (row_weights) row_weights[row] = choices.weight(token, pair - token * top_k);
    pair_rows[pair] = bucket < choices.shape.experts ? row : -1;
  }

  __device__ void record_count(int bucket, int count) const {
    if (bucket < choices.shape.experts) counts[bucket] = count;
    if (bucket == choices.shape.experts && valid) *valid = pairs - count;
  }
};

// How many of four keys lie in [first, first + span).
__device__ __forceinline__ int count_within(uint4 keys, unsigned first, unsigned span) {
  return (keys.x - first < span) + (keys.y - first < span) + (keys.z - first < span) +
         (keys.w - first < span);
}

// Few pairs, one launch: a pair's row is the number of pairs that sort before it. That is quadratic
// work, but it is spread over the whole card and no step waits for another.
namespace few {

constexpr int kPairBits = 11, kMaxPairs = 1 << kPairBits, kMaxExperts = 1 << (31 - kPairBits);
constexpr int kPairsPerBlock = 16;

__device__ void place_pairs(const Params& p, int first_pair) {
  __shared__ uint4 key_vectors[kMaxPairs / 4];
  __shared__ int rows[kPairsPerBlock];
  unsigned* keys = reinterpret_cast<unsigned*>(key_vectors);
  const int thread = threadIdx.x, padded = ceil_div(p.pairs, kPairsPerBlock) * kPairsPerBlock;

  if (thread < kPairsPerBlock) rows[thread] = 0;
  for (int pair = thread; pair < padded; pair += kThreads) {
    keys[pair] = pair < p.pairs ? p.bucket_of(pair) << kPairBits | pair : ~0u;
  }
  __syncthreads();

  const int own = thread % kPairsPerBlock, pair = first_pair + own;
  const unsigned key = keys[pair];
  int earlier = 0;
  for (int i = thread / kPairsPerBlock; i < padded / 4; i += kThreads / kPairsPerBlock) {
    earlier += count_within(key_vectors[i], 0, key);
  }
  if (earlier) atomicAdd(&rows[own], earlier);
  __syncthreads();
  if (thread < kPairsPerBlock && pair < p.pairs) p.place(pair, key >> kPairBits, rows[own]);
}

__device__ void count_window(const Params& p, int first_bucket) {
  __shared__ int counts[kWindow];
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (int pair = threadIdx.x; pair < p.pairs; pair += kThreads) {
    const unsigned local = p.bucket_of(pair) - first_bucket;
    if (local < kWindow) atomicAdd(&counts[local], 1);
  }
  __syncthreads();
  p.record_count(first_bucket + threadIdx.x, counts[threadIdx.x]);
}

__global__ void __launch_bounds__(kThreads) sort_kernel(Params p) {
  if (p.gave_head_start(0)) return;
  await_previous_kernel();
  const int block = blockIdx.x, placing = ceil_div(p.pairs, kPairsPerBlock);
  if (block < placing) return place_pairs(p, block * kPairsPerBlock);
  count_window(p, (block - placing) * kWindow);
}

}  // namespace few

// Many pairs, two launches, over segments of kThreads pairs. The first ranks each pair among its
// segment's pairs of the same bucket; the second adds the rows that come before those.
namespace many {

// Histograms are [sheaf][bucket][segment in the sheaf], so that one load reads a bucket's sheaf.
constexpr int kSheaf = sizeof(uint4) / sizeof(uint16_t);
constexpr int kRun = 32;  // consecutive pairs, ranked by comparison
constexpr int kRunsPerWord = 4, kTallyWords = kThreads / kRun / kRunsPerWord;

GD_HOST_DEVICE int sheaves_for(int pairs) { return ceil_div(pairs, kThreads * kSheaf); }

__device__ __forceinline__ int sum_of_bytes(unsigned word) { return word * 0x01010101u >> 24; }

// Of the first `count` of a sheaf's values.
__device__ __forceinline__ int sum_of(uint4 sheaf, int count = kSheaf) {
  const unsigned words[] = {sheaf.x, sheaf.y, sheaf.z, sheaf.w};
  unsigned halves = 0;
  GD_UNROLL
  for (int i = 0; i < 4; ++i) {
    halves += count > 2 * i + 1 ? words[i] : count > 2 * i ? words[i] & 0xffff : 0;
  }
  return (halves & 0xffff) + (halves >> 16);
}

// A block takes one segment and one window. Ranks wait in `pair_rows` for the second launch.
__global__ void __launch_bounds__(kThreads) rank_kernel(Params p) {
  __shared__ unsigned tallies[kTallyWords][kWindow];  // a byte for each run and bucket
  __shared__ uint4 keys[kThreads / 4];
  if (p.gave_head_start(0)) return;
  const int thread = threadIdx.x, segments = sheaves_for(p.pairs) * kSheaf;
  const int segment = blockIdx.x % segments, first_bucket = blockIdx.x / segments * kWindow;
  GD_UNROLL
  for (int word = 0; word < kTallyWords; ++word) tallies[word][thread] = 0;
  __syncthreads();
  await_previous_kernel();

  const int pair = segment * kThreads + thread, run = thread / kRun, position = thread % kRun;
  const unsigned local = pair < p.pairs ? p.bucket_of(pair) - first_bucket : kWindow;
  const bool is_in_window = local < kWindow;
  const int own_word = run / kRunsPerWord;
  const unsigned own_unit = 1u << 8 * (run % kRunsPerWord);
  reinterpret_cast<unsigned*>(keys)[thread] = is_in_window ? local * kRun + position : ~0u;
  if (is_in_window) atomicAdd(&tallies[own_word][local], own_unit);
  __syncthreads();

  if (is_in_window) {
    int rank = sum_of_bytes(tallies[own_word][local] & (own_unit - 1));
    for (int word = 0; word < own_word; ++word) rank += sum_of_bytes(tallies[word][local]);
    GD_UNROLL
    for (int i = 0; i < kRun / 4; ++i) {
      rank += count_within(keys[run * (kRun / 4) + i], local * kRun, position);
    }
    p.pair_rows[pair] = rank;
  }
  if (const int bucket = first_bucket + thread; bucket < p.buckets()) {
    int count = 0;
    GD_UNROLL
    for (int word = 0; word < kTallyWords; ++word) count += sum_of_bytes(tallies[word][thread]);
    const int64_t sheaf = int64_t(segment / kSheaf) * p.buckets() + bucket;
    p.histograms[sheaf * kSheaf + segment % kSheaf] = count;
  }
}

// The sum of `value` over this thread and the block's earlier ones. Sets `total` to the block's.
__device__ int running_sum(int value, int& total) {
  __shared__ int sums[2][kThreads];
  const int thread = threadIdx.x;
  int side = 0;
  GD_UNROLL
  for (int distance = 1; distance < kThreads; distance *= 2, side ^= 1) {
    sums[side][thread] = value;
    __syncthreads();
    if (thread >= distance) value += sums[side][thread - distance];
  }
  __shared__ int last;
  if (thread == kThreads - 1) last = value;
  __syncthreads();
  total = last;
  return value;
}

// A block takes one segment, and every window in turn.
__global__ void __launch_bounds__(kThreads, 1) place_kernel(Params p) {
  __shared__ int first_rows[kWindow];
  if (p.gave_head_start(1)) return;
  await_previous_kernel();
  const int thread = threadIdx.x, segment = blockIdx.x, pair = segment * kThreads + thread;
  const int sheaves = sheaves_for(p.pairs), own_sheaf = segment / kSheaf;
  const int rank = pair < p.pairs ? p.pair_rows[pair] : 0;
  const int own_bucket = pair < p.pairs ? p.bucket_of(pair) : -1;

  for (int first_bucket = 0, first_row = 0; first_bucket < p.buckets(); first_bucket += kWindow) {
    int count = 0, in_earlier_segments = 0;
    if (const int bucket = first_bucket + thread; bucket < p.buckets()) {
      const uint4* column = reinterpret_cast<const uint4*>(p.histograms) + bucket;
      const uint4 own = column[int64_t(own_sheaf) * p.buckets()];
      constexpr int kInFlight = 8;
      GD_KEEP_LOOP
      for (int first = 0; first < sheaves; first += kInFlight) {
        uint4 loaded[kInFlight] = {};
        GD_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          if (first + i < sheaves) loaded[i] = column[int64_t(first + i) * p.buckets()];
        }
        GD_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          count += sum_of(loaded[i]);
          if (first + i < own_sheaf) in_earlier_segments = count;
        }
      }
      in_earlier_segments += sum_of(own, segment % kSheaf);
      if (segment == 0) p.record_count(bucket, count);
    }
    int window_rows;
    first_rows[thread] = first_row + running_sum(count, window_rows) - count + in_earlier_segments;
    first_row += window_rows;
    __syncthreads();
    if (const unsigned local = own_bucket - first_bucket; local < kWindow) {
      p.place(pair, own_bucket, first_rows[local] + rank);
    }
  }
}

}  // namespace many

bool has_few_pairs(const ChoicesShape& shape) {
  return shape.tokens * shape.top_k <= few::kMaxPairs && shape.experts < few::kMaxExperts;
}

struct Pass {
  Launch launch;
  int blocks;

  Pass(void (*kernel)(Params), int blocks)
      : launch(reinterpret_cast<const void*>(kernel), kThreads), blocks(blocks) {}
};

std::vector<Pass> passes_for(const ChoicesShape& shape) {
  const int pairs = shape.tokens * shape.top_k, windows = ceil_div(shape.experts + 1, kWindow);
  if (has_few_pairs(shape)) {
    return {{few::sort_kernel, ceil_div(pairs, few::kPairsPerBlock) + windows}};
  }
  return {{many::rank_kernel, many::sheaves_for(pairs) * many::kSheaf * windows},
          {many::place_kernel, ceil_div(pairs, kThreads)}};
}

}  // namespace

// A chunk has at most 16 sheaves, so this is at most 256 bytes a bucket however long the batch is.
size_t sort_scratch_bytes(ChoicesShape shape) {
  if (has_few_pairs(shape)) return 0;
  return sizeof(uint4) * many::sheaves_for(shape.tokens * shape.top_k) * (shape.experts + 1);
}

Sort plan_sort(ChoicesShape shape, HeadStart head_start) {
  return [shape, head_start, top_k = Divisor(shape.top_k), passes = passes_for(shape)](
             cudaStream_t stream, const void* ids, const void* weights, const void* map,
             const char* w13, int* counts, int* row_tokens, int* pair_rows, float* row_weights,
             int* valid, void* scratch) {
    const Choices choices{shape, ids, weights, map};
    const int pairs = shape.tokens * top_k;
    auto* histograms = static_cast<uint16_t*>(scratch);
    const Params params{choices,     top_k, pairs,      counts,     row_tokens, pair_rows,
                        row_weights, valid, histograms, head_start, w13};
    for (const Pass& pass : passes) pass.launch(pass.blocks + head_start.blocks, stream, params);
  };
}

}  // namespace gemm_dispatch::moe
