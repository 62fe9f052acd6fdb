#include "hopper/instances/plain.cuh"

namespace gemm_dispatch::hopper {

template struct PlainKernels<DType::kBFloat16, WeightsStored::kNK>;
template struct PlainKernels<DType::kFloat16, WeightsStored::kNK>;

}  // namespace gemm_dispatch::hopper
