#include "hopper/hopper.h"

#include "hopper/instances.h"

namespace gemm_dispatch::hopper {
namespace {

template <DType kType>
std::unique_ptr<Plan> plan_for(const GemmShape& shape, const Variant& variant) {
  return shape.w.col == 1 ? plan_instance<kType, WeightsStored::kNK>(shape, variant)
                          : plan_instance<kType, WeightsStored::kKN>(shape, variant);
}

}  // namespace

std::unique_ptr<Plan> plan(const GemmShape& shape, int rows, int cols, int multicast, int k_split,
                           bool on_demand) {
  if (lesser(multicast, k_split) != 1) {
    throw std::invalid_argument("a cluster either multicasts or splits K");
  }
  const Variant variant{rows, cols, {multicast, k_split}, on_demand};
  return shape.dtype == DType::kFloat16 ? plan_for<DType::kFloat16>(shape, variant)
                                        : plan_for<DType::kBFloat16>(shape, variant);
}

}  // namespace gemm_dispatch::hopper
