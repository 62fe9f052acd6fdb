#include "mma/instances/plan.cuh"

namespace gemm_dispatch::mma {

template std::unique_ptr<Plan> plan_format<Format::kPlain>(const Request&);
template std::unique_ptr<Plan> plan_format<Format::kBf12>(const Request&);
template std::unique_ptr<Plan> plan_format<Format::kInt8>(const Request&);

}  // namespace gemm_dispatch::mma
