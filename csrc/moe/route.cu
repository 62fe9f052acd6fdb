// A block of one warp routes one token. Its logits sit in shared memory, and each choice is one
// pass over them.
#include "moe/route.h"

#include "common/context.h"
#include "common/device.cuh"
#include "common/loading.h"

namespace gemm_dispatch::moe {
namespace {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = ~0u;

struct Vector {
  const void* data;
  DType dtype;
  int64_t stride;

  __device__ float at(int index, int64_t start = 0) const {
    return load_as_float(data, dtype, start + index * stride);
  }
};

struct Params {
  Vector logits, bias;
  int64_t token_stride;
  int experts, top_k, groups, top_groups;
  Scoring scoring;
  bool renormalize;
  float scale;
  float* weights;
  int32_t* ids;
};

template <class Value, class Combine>
__device__ Value across_lanes(Value value, Combine combine) {
  GD_UNROLL
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step, kLanes));
  }
  return value;
}

__device__ unsigned highest_of_lanes(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return across_lanes(value, greater<unsigned>);
#endif
}

// Choices are made by key. A NaN becomes -inf, which frees NaN to mean "out of the running".
// Adding zero makes -0 tie with +0.
__device__ float as_key(float value) { return isnan(value) ? -INFINITY : value + 0.f; }

// Orders as the keys do, with 0 for one that is out of the running.
__device__ unsigned ordinal(float key) {
  const unsigned bits = __float_as_uint(key), sign = 1u << 31;
  return isnan(key) ? 0 : bits & sign ? ~bits : bits | sign;
}

// Takes the first of the highest keys out of the running. A lane touches only its own keys.
__device__ int take_best(float* keys, int count) {
  unsigned best = 0, index = 0;
  for (int i = threadIdx.x; i < count; i += kLanes) {
    const unsigned candidate = ordinal(keys[i]);
    if (candidate > best) best = candidate, index = i;
  }
  const bool leads = best == highest_of_lanes(best);
  index = ~highest_of_lanes(leads ? ~index : 0);
  if (index % kLanes == threadIdx.x) keys[index] = NAN;
  return index;
}

// A score is exp(exponent) / divisor. Kept apart, they give a ratio of scores that underflow.
struct Scorer {
  Scoring scoring;
  float peak, total;  // of a softmax

  __device__ float exponent(float logit) const {
    if (scoring == Scoring::kSoftmax) return logit;
    return fminf(logit, 0) * (scoring == Scoring::kSigmoid ? 1 : 0.5f);
  }

  __device__ float divisor(float logit) const {
    if (scoring == Scoring::kSoftmax) return total;
    if (scoring == Scoring::kSigmoid) return 1 + expf(-fabsf(logit));
    const float small = fmaxf(expf(-fabsf(logit)), 0x1p-46f);
    return 1 / sqrtf(logit < 0 ? log1pf(small) / small : logit + log1pf(small));
  }

  __device__ float score(float logit, float shift) const {
    return expf(exponent(logit) - shift) / divisor(logit);
  }

  __device__ float own_shift() const { return scoring == Scoring::kSoftmax ? peak : 0; }
};

__device__ float largest_of_lanes(float value) {
  return across_lanes(value, [](float a, float b) { return fmaxf(a, b); });
}

__device__ float sum_of_lanes(float value) {
  return across_lanes(value, [](float a, float b) { return a + b; });
}

__device__ Scorer read_logits(const Params& p, float* logits, float* keys) {
  float peak = -INFINITY, total = 0;
  for (int e = threadIdx.x; e < p.experts; e += kLanes) {
    logits[e] = p.logits.at(e, blockIdx.x * p.token_stride);
    peak = fmaxf(peak, logits[e]);
  }
  if (p.scoring == Scoring::kSoftmax) {
    peak = largest_of_lanes(peak);
    for (int e = threadIdx.x; e < p.experts; e += kLanes) total += expf(logits[e] - peak);
    total = sum_of_lanes(total);
  }
  const Scorer scorer{p.scoring, peak, total};
  for (int e = threadIdx.x; e < p.experts; e += kLanes) {
    // Logits order as their scores do, and still differ where those have saturated.
    keys[e] = as_key(p.bias.data ? scorer.score(logits[e], scorer.own_shift()) + p.bias.at(e)
                                 : logits[e]);
  }
  return scorer;
}

__device__ void drop_weak_groups(const Params& p, float* keys, float* group_keys) {
  const int size = p.experts / p.groups;
  for (int g = threadIdx.x; g < p.groups; g += kLanes) {
    float first = -INFINITY, second = -INFINITY;
    for (int e = g * size; e < (g + 1) * size; ++e) {
      second = fmaxf(second, fminf(first, keys[e]));
      first = fmaxf(first, keys[e]);
    }
    group_keys[g] = as_key(p.bias.data && size > 1 ? first + second : first);
  }
  for (int i = 0; i < p.top_groups; ++i) take_best(group_keys, p.groups);
  __syncthreads();
  for (int e = threadIdx.x; e < p.experts; e += kLanes) {
    const bool was_taken = isnan(group_keys[e / size]);
    if (!was_taken) keys[e] = NAN;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kLanes) route_kernel(const Params p) {
  extern __shared__ float shared[];
  float *logits = shared, *keys = logits + p.experts, *spare = keys + p.experts;
  const Scorer scorer = read_logits(p, logits, keys);
  __syncthreads();
  if (p.top_groups < p.groups) drop_weak_groups(p, keys, spare);

  const int64_t row = int64_t(blockIdx.x) * p.top_k;
  float highest = -INFINITY;
  for (int slot = 0; slot < p.top_k; ++slot) {
    const int expert = take_best(keys, p.experts);
    highest = fmaxf(highest, scorer.exponent(logits[expert]));
    if (slot % kLanes == threadIdx.x) p.ids[row + slot] = expert, spare[slot] = logits[expert];
  }

  const float shift = p.renormalize && highest > -INFINITY ? highest : scorer.own_shift();
  float total = 0;
  for (int slot = threadIdx.x; slot < p.top_k; slot += kLanes) {
    total += spare[slot] = scorer.score(spare[slot], shift);
  }
  total = sum_of_lanes(total);
  if (!p.renormalize || total == 0) total = 1;
  for (int slot = threadIdx.x; slot < p.top_k; slot += kLanes) {
    p.weights[row + slot] = spare[slot] / total * p.scale;
  }
}

}  // namespace

void route(uintptr_t logits, DType logits_dtype, int tokens, int experts, int64_t token_stride,
           int64_t expert_stride, uintptr_t bias, DType bias_dtype, int64_t bias_stride, int top_k,
           Scoring scoring, bool renormalize, int groups, int top_groups, float scale,
           uintptr_t weights, uintptr_t ids, int device, uintptr_t stream) {
  bind_thread_to(device);
  load_kernel(route_kernel);
  const Params params{{reinterpret_cast<const void*>(logits), logits_dtype, expert_stride},
                      {reinterpret_cast<const void*>(bias), bias_dtype, bias_stride},
                      token_stride,
                      experts,
                      top_k,
                      groups,
                      top_groups,
                      scoring,
                      renormalize,
                      scale,
                      reinterpret_cast<float*>(weights),
                      reinterpret_cast<int32_t*>(ids)};
  const size_t shared_bytes = (2 * experts + greater(groups, top_k)) * sizeof(float);
  route_kernel<<<tokens, kLanes, shared_bytes, reinterpret_cast<cudaStream_t>(stream)>>>(params);
  check(cudaGetLastError(), "routing");
}

}  // namespace gemm_dispatch::moe
