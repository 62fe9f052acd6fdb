#include "hopper/instances/activated.cuh"

namespace gemm_dispatch::hopper {

template struct ActivatedKernels<DType::kBFloat16, W13::kGatedNK>;
template struct ActivatedKernels<DType::kFloat16, W13::kGatedNK>;

}  // namespace gemm_dispatch::hopper
