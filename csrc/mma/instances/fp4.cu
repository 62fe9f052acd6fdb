#include "mma/instances/plan.cuh"

namespace gemm_dispatch::mma {

template std::unique_ptr<Plan> plan_format<Format::kMxfp4>(const Request&);
template std::unique_ptr<Plan> plan_format<Format::kNvfp4>(const Request&);

}  // namespace gemm_dispatch::mma
