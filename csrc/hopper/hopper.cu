#include "hopper/hopper.h"

#include "hopper/instances.h"

namespace gemm_dispatch::hopper {
namespace {

template <DType kType>
std::unique_ptr<Plan> plan_for(const GemmShape& shape, const std::string& tile, Cluster cluster) {
  return shape.w.col == 1 ? plan_instance<kType, WeightsStored::kNK>(shape, tile, cluster)
                          : plan_instance<kType, WeightsStored::kKN>(shape, tile, cluster);
}

}  // namespace

std::unique_ptr<Plan> plan(const GemmShape& shape, const std::string& tile, int multicast,
                           int k_split) {
  if (lesser(multicast, k_split) != 1) {
    throw std::invalid_argument("a cluster either multicasts or splits K");
  }
  const Cluster cluster{multicast, k_split};
  return shape.dtype == DType::kFloat16 ? plan_for<DType::kFloat16>(shape, tile, cluster)
                                        : plan_for<DType::kBFloat16>(shape, tile, cluster);
}

}  // namespace gemm_dispatch::hopper
