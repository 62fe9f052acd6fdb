#include "mma/instances/plan.cuh"

namespace gemm_dispatch::mma {

template std::unique_ptr<Plan> plan_format<Format::kInt4>(const Request&);
template std::unique_ptr<Plan> plan_format<Format::kInt4Zp>(const Request&);

}  // namespace gemm_dispatch::mma
