#pragma once

#include "hopper/gather_loader.cuh"
#include "hopper/instances.h"
#include "hopper/pair_plan.cuh"

namespace gemm_dispatch::hopper {

template <W13 kW13>
constexpr Major kMajorFor = kW13 == W13::kInterleavedKN ? Major::MN : Major::K;

template <W13 kW13>
using ColumnsFor =
    std::tuple_element_t<size_t(kW13),
                         std::tuple<RegroupedGateColumns, InterleavedGateColumns, Relu2Columns>>;

template <DType kType, W13 kW13>
std::unique_ptr<Plan> ActivatedKernels<kType, kW13>::gathered(const GemmShape& shape,
                                                              moe::Activation activation,
                                                              const Variant& variant) {
  constexpr Use kUse = kMajorFor<kW13> == Major::K ? kGather : kGatherKN;
  return plan_for_tiling<Format::kPlain, kUse>(variant, [&](auto tiling) {
    using Buffers = Stages<ElementOf<kType>, Format::kPlain, kMajorFor<kW13>, decltype(tiling)>;
    using Made = GroupedPlan<Buffers, GatherLoader, ColumnsFor<kW13>>;
    return std::make_unique<Made>(shape, variant, ColumnsFor<kW13>(activation, shape.n));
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
