#include "hopper/hopper.h"

#include "common/loading.h"
#include "hopper/instances.h"
#include "quant/formats.h"

namespace gemm_dispatch::hopper {
namespace {

template <template <DType, auto> class Kernels, auto kKind, class Use>
std::unique_ptr<Plan> with_dtype(const GemmShape& shape, Use use) {
  return shape.dtype == DType::kFloat16 ? use(Kernels<DType::kFloat16, kKind>{})
                                        : use(Kernels<DType::kBFloat16, kKind>{});
}

template <DType kType, auto kStored>
using Plain = PlainKernels<kType, kStored>;
template <DType kType, auto kW13>
using Activated = ActivatedKernels<kType, kW13>;

template <class Use>
std::unique_ptr<Plan> with_quantized_kernels(const GemmShape& shape, Use use) {
  return quant::with_format<Format::kFp8Block>(
      shape.w_quantization.format, [&](auto format) { return use(QuantizedKernels<format()>{}); });
}

bool is_plain(const GemmShape& shape) { return shape.w_quantization.format == Format::kPlain; }

template <class Use>
std::unique_ptr<Plan> with_plain_kernels(const GemmShape& shape, Use use) {
  return shape.w.col == 1 ? with_dtype<Plain, WeightsStored::kNK>(shape, use)
                          : with_dtype<Plain, WeightsStored::kKN>(shape, use);
}

template <class Use>
std::unique_ptr<Plan> with_activated_kernels(const GemmShape& shape, moe::Activation activation,
                                             Use use) {
  if (shape.w.col == 1) {
    return activation.gating == moe::Gating::kNone
               ? with_dtype<Activated, W13::kUngatedNK>(shape, use)
               : with_dtype<Activated, W13::kGatedNK>(shape, use);
  }
  if (activation.gating == moe::Gating::kNone) {
    throw std::invalid_argument("a w13 stored [K, N] is fused only if it has a gate");
  }
  return activation.gating == moe::Gating::kHalves
             ? with_dtype<Activated, W13::kHalvesKN>(shape, use)
             : with_dtype<Activated, W13::kInterleavedKN>(shape, use);
}

__global__ void empty_kernel() {}

}  // namespace

void load() { load_kernel(empty_kernel); }

std::unique_ptr<Plan> plan(const GemmShape& shape, const Variant& variant) {
  const auto grouped = [&](auto kernels) { return kernels.grouped(shape, variant); };
  if (is_plain(shape)) {
    const bool is_aligned = shape.alignment == 16 && shape.n % 8 == 0;
    return is_aligned ? with_plain_kernels(shape, grouped) : plan_unaligned(shape, variant);
  }
  const bool is_wide = shape.dtype == DType::kFloat32 || shape.dtype == DType::kInt32;
  if (is_wide || shape.w.col != 1) return plan_integer(shape, variant);
  return with_quantized_kernels(shape, grouped);
}

std::unique_ptr<Plan> plan_gathered(const GemmShape& shape, moe::Activation activation,
                                    const Variant& variant) {
  const auto gathered = [&](auto kernels) { return kernels.gathered(shape, activation, variant); };
  return is_plain(shape) ? with_activated_kernels(shape, activation, gathered)
                         : with_quantized_kernels(shape, gathered);
}

std::unique_ptr<Plan> plan_pairs(const GemmShape& shape, moe::Activation activation,
                                 moe::ChoicesShape choices, const Variant& variant) {
  return with_activated_kernels(shape, activation, [&](auto kernels) {
    return kernels.pairs(shape, activation, choices, variant);
  });
}

std::unique_ptr<Plan> plan_weighted_sum(const GemmShape& shape, moe::ChoicesShape choices,
                                        const Variant& variant) {
  return with_plain_kernels(
      shape, [&](auto kernels) { return kernels.weighted_sum(shape, choices, variant); });
}

}  // namespace gemm_dispatch::hopper
