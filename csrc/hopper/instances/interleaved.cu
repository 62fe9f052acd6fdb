#include "hopper/instances/activated.cuh"

namespace gemm_dispatch::hopper {

template struct ActivatedKernels<DType::kBFloat16, W13::kInterleavedKN>;
template struct ActivatedKernels<DType::kFloat16, W13::kInterleavedKN>;

}  // namespace gemm_dispatch::hopper
