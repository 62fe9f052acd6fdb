#include "hopper/grouped_plan.cuh"
#include "hopper/instances.h"
#include "hopper/unaligned_epilogue.cuh"
#include "hopper/unaligned_loader.cuh"

namespace gemm_dispatch::hopper {
namespace {

template <DType kType, Major kWeights, template <class...> class Loader>
std::unique_ptr<Plan> plan_as(const GemmShape& shape, const Variant& variant) {
  using T = ElementOf<kType>;
  return plan_for_tiling<Format::kPlain, kUnaligned>(variant, [&](auto tiling) {
    using Buffers = Stages<T, Format::kPlain, kWeights, decltype(tiling)>;
    using Made = GroupedPlan<Buffers, Loader, PlainColumns, WgmmaMainloop<Buffers>,
                             UnalignedEpilogue<T, decltype(tiling)>>;
    return std::make_unique<Made>(shape, variant, PlainColumns{});
  });
}

template <DType kType>
std::unique_ptr<Plan> plan_in(const GemmShape& shape, const Variant& variant) {
  return shape.w.col == 1 ? plan_as<kType, Major::K, TmaLoader>(shape, variant)
                          : plan_as<kType, Major::MN, UnalignedLoader>(shape, variant);
}

}  // namespace

std::unique_ptr<Plan> plan_unaligned(const GemmShape& shape, const Variant& variant) {
  return shape.dtype == DType::kFloat16 ? plan_in<DType::kFloat16>(shape, variant)
                                        : plan_in<DType::kBFloat16>(shape, variant);
}

}  // namespace gemm_dispatch::hopper
