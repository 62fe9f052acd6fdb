#include "hopper/instances/plain.cuh"

namespace gemm_dispatch::hopper {

template struct PlainKernels<DType::kBFloat16, WeightsStored::kKN>;
template struct PlainKernels<DType::kFloat16, WeightsStored::kKN>;

}  // namespace gemm_dispatch::hopper
