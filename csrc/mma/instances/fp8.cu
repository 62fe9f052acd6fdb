#include "mma/instances/plan.cuh"

namespace gemm_dispatch::mma {

template std::unique_ptr<Plan> plan_format<Format::kFp8Block>(const Request&);
template std::unique_ptr<Plan> plan_format<Format::kFp8>(const Request&);
template std::unique_ptr<Plan> plan_format<Format::kInt4Fp8>(const Request&);
template std::unique_ptr<Plan> plan_format<Format::kMxfp4Fp8>(const Request&);

}  // namespace gemm_dispatch::mma
