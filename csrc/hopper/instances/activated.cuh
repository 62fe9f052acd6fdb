#pragma once

#include "hopper/gather_loader.cuh"
#include "hopper/instances.h"
#include "hopper/pair_plan.cuh"

namespace gemm_dispatch::hopper {

template <Gating kGating>
constexpr Major kMajorFor = kGating == Gating::kInterleavedKN ? Major::MN : Major::K;

template <Gating kGating>
using ColumnsFor =
    std::tuple_element_t<size_t(kGating),
                         std::tuple<RegroupedGateColumns, InterleavedGateColumns, Relu2Columns>>;

template <DType kType, Gating kGating>
std::unique_ptr<Plan> ActivatedKernels<kType, kGating>::gathered(const GemmShape& shape,
                                                                 moe::Activation activation,
                                                                 const Variant& variant) {
  using Compiled = std::conditional_t<kMajorFor<kGating> == Major::K,
                                      Joined<GatherTilings, NarrowGatherTilings>, GatherTilings>;
  return plan_for_tiling<Compiled>(variant.rows, variant.cols, [&](auto tiling) {
    using Buffers = Stages<ElementOf<kType>, Format::kPlain, kMajorFor<kGating>, decltype(tiling)>;
    using Made = GroupedPlan<Buffers, GatherLoader, ColumnsFor<kGating>>;
    return std::make_unique<Made>(shape, variant, ColumnsFor<kGating>(activation, shape.n));
  });
}

template <DType kType, Gating kGating>
std::unique_ptr<Plan> ActivatedKernels<kType, kGating>::pairs(const GemmShape& shape,
                                                              moe::Activation activation,
                                                              const moe::ChoicesShape& choices) {
  using Made = PairPlan<ElementOf<kType>, kMajorFor<kGating>, PairTiling, ColumnsFor<kGating>>;
  return std::make_unique<Made>(shape, choices, ColumnsFor<kGating>(activation, shape.n));
}

}  // namespace gemm_dispatch::hopper
