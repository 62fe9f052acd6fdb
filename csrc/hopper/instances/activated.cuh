#pragma once

#include "hopper/gather_loader.cuh"
#include "hopper/instances.h"
#include "hopper/pair_plan.cuh"

namespace gemm_dispatch::hopper {

template <W13 kW13>
constexpr Major kMajorFor =
    kW13 == W13::kInterleavedKN || kW13 == W13::kHalvesKN ? Major::MN : Major::K;

template <W13 kW13>
using ColumnsFor =
    std::tuple_element_t<size_t(kW13), std::tuple<RegroupedGateColumns, InterleavedGateColumns,
                                                  Relu2Columns, RegroupedGateColumns>>;

template <DType kType, W13 kW13>
std::unique_ptr<Plan> ActivatedKernels<kType, kW13>::gathered(const GemmShape& shape,
                                                              moe::Activation activation,
                                                              const Variant& variant) {
  using Columns = ColumnsFor<kW13>;
  const Columns columns(activation, shape.n);
  if (variant.is_copied) {
    return plan_for_tiling<Format::kPlain, (kW13 == W13::kGatedNK) * kCopied>(
        variant, [&](auto tiling) {
          using Buffers = Stages<ElementOf<kType>, Format::kPlain, Major::K, decltype(tiling)>;
          return std::make_unique<GroupedPlan<Buffers, TmaLoader, Columns>>(shape, variant,
                                                                            columns);
        });
  }
  constexpr Use kUse = kW13 == W13::kHalvesKN        ? kGatherHalves
                       : kW13 == W13::kInterleavedKN ? kGatherKN
                                                     : kGather;
  return plan_for_tiling<Format::kPlain, kUse>(variant, [&](auto tiling) {
    using Buffers = Stages<ElementOf<kType>, Format::kPlain, kMajorFor<kW13>, decltype(tiling)>;
    return std::make_unique<GroupedPlan<Buffers, GatherLoader, Columns>>(shape, variant, columns);
  });
}

template <DType kType, W13 kW13>
std::unique_ptr<Plan> ActivatedKernels<kType, kW13>::pairs(const GemmShape& shape,
                                                           moe::Activation activation,
                                                           const moe::ChoicesShape& choices,
                                                           const Variant& variant) {
  return plan_for_tiling<Format::kPlain, kPairs>(variant, [&](auto tiling) {
    using Made = PairPlan<ElementOf<kType>, kMajorFor<kW13>, decltype(tiling), ColumnsFor<kW13>>;
    return std::make_unique<Made>(shape, choices, ColumnsFor<kW13>(activation, shape.n));
  });
}

}  // namespace gemm_dispatch::hopper
