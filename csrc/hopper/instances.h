// The kernels are compiled in instances/, a kind to a file, so that they build in parallel.
#pragma once

#include "hopper/hopper.h"

namespace gemm_dispatch::hopper {

enum class WeightsStored { kNK, kKN };

// For a plain GEMM, or a layer's second.
template <DType kType, WeightsStored kStored>
struct PlainKernels {
  static std::unique_ptr<Plan> grouped(const GemmShape& shape, const Variant& variant);
  static std::unique_ptr<Plan> weighted_sum(const GemmShape& shape,
                                            const moe::ChoicesShape& choices,
                                            const Variant& variant);
};

// The kinds of w13 that a layer's first GEMM has kernels for.
enum class W13 { kGatedNK, kInterleavedKN, kUngatedNK, kHalvesKN };

template <DType kType, W13 kW13>
struct ActivatedKernels {
  static std::unique_ptr<Plan> gathered(const GemmShape& shape, moe::Activation activation,
                                        const Variant& variant);
  static std::unique_ptr<Plan> pairs(const GemmShape& shape, moe::Activation activation,
                                     const moe::ChoicesShape& choices, const Variant& variant);
};

// For quantised weights stored [N, K]. With 8-bit activations, one kernel has both types of result.
template <Format kFormat>
struct QuantizedKernels {
  static std::unique_ptr<Plan> grouped(const GemmShape& shape, const Variant& variant);
  static std::unique_ptr<Plan> gathered(const GemmShape& shape, moe::Activation activation,
                                        const Variant& variant);
};

// For plain operands, if N is no multiple of 8, or out or weights stored [K, N] are not aligned.
std::unique_ptr<Plan> plan_unaligned(const GemmShape& shape, const Variant& variant);

// For int8 operands with a 32-bit result, or with weights stored [K, N].
std::unique_ptr<Plan> plan_integer(const GemmShape& shape, const Variant& variant);

}  // namespace gemm_dispatch::hopper
