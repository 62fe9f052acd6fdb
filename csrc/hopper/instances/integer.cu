#include "hopper/direct_epilogue.cuh"
#include "hopper/grouped_plan.cuh"
#include "hopper/instances.h"
#include "hopper/loader.cuh"
#include "hopper/mainloops/int8_mainloop.cuh"

namespace gemm_dispatch::hopper {
namespace {

template <DType kType, Major kWeights>
std::unique_ptr<Plan> plan_as(const GemmShape& shape, const Variant& variant) {
  using T = ElementOf<kType>;
  using Columns = std::conditional_t<kWeights == Major::K, PlainColumns, NeighbouringColumns>;
  constexpr Use kUse = kWeights == Major::K ? kDirectStores : kDirectStoresKN;
  return plan_for_tiling<Format::kInt8, kUse>(variant, [&](auto tiling) {
    using Buffers = Stages<T, Format::kInt8, kWeights, decltype(tiling)>;
    using Made = GroupedPlan<Buffers, TmaLoader, Columns, Int8Mainloop<Buffers, Columns>,
                             DirectEpilogue<T, decltype(tiling), Columns>>;
    return std::make_unique<Made>(shape, variant, Columns{});
  });
}

template <DType kType>
std::unique_ptr<Plan> plan_wide(const GemmShape& shape, const Variant& variant) {
  return shape.w.col == 1 ? plan_as<kType, Major::K>(shape, variant)
                          : plan_as<kType, Major::MN>(shape, variant);
}

}  // namespace

std::unique_ptr<Plan> plan_integer(const GemmShape& shape, const Variant& variant) {
  if (shape.dtype == DType::kInt32) return plan_wide<DType::kInt32>(shape, variant);
  if (shape.dtype == DType::kFloat32) return plan_wide<DType::kFloat32>(shape, variant);
  return shape.dtype == DType::kFloat16 ? plan_as<DType::kFloat16, Major::MN>(shape, variant)
                                        : plan_as<DType::kBFloat16, Major::MN>(shape, variant);
}

}  // namespace gemm_dispatch::hopper
