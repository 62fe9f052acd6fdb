#include "hopper/instances.cuh"

namespace gemm_dispatch::hopper {

template std::unique_ptr<Plan> plan_instance<DType::kBFloat16, WeightsStored::kNK>(const GemmShape&,
                                                                                   const Variant&);

}  // namespace gemm_dispatch::hopper
