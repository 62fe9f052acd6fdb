#pragma once

#include "hopper/instances.h"
#include "hopper/pair_plan.cuh"

namespace gemm_dispatch::hopper {

template <WeightsStored kStored>
constexpr Major kMajorOf = kStored == WeightsStored::kNK ? Major::K : Major::MN;

template <DType kType, WeightsStored kStored>
std::unique_ptr<Plan> PlainKernels<kType, kStored>::grouped(const GemmShape& shape,
                                                            const Variant& variant) {
  constexpr unsigned kUses = kStored == WeightsStored::kNK ? unsigned(kGemm) : kGemmKN | kFewRowsKN;
  return plan_for_tiling<Format::kPlain, kUses>(variant, [&](auto tiling) {
    using Buffers = Stages<ElementOf<kType>, Format::kPlain, kMajorOf<kStored>, decltype(tiling)>;
    using Made = GroupedPlan<Buffers, TmaLoader, PlainColumns>;
    return std::make_unique<Made>(shape, variant, PlainColumns{});
  });
}

template <DType kType, WeightsStored kStored>
std::unique_ptr<Plan> PlainKernels<kType, kStored>::weighted_sum(const GemmShape& shape,
                                                                 const moe::ChoicesShape& choices,
                                                                 const Variant& variant) {
  return plan_for_tiling<Format::kPlain, kWeightedSum>(variant, [&](auto tiling) {
    using Made = PairPlan<ElementOf<kType>, kMajorOf<kStored>, decltype(tiling), PlainColumns>;
    return std::make_unique<Made>(shape, choices, PlainColumns{});
  });
}

}  // namespace gemm_dispatch::hopper
