#include "hopper/instances/activated.cuh"

namespace gemm_dispatch::hopper {

template struct ActivatedKernels<DType::kBFloat16, Gating::kUngatedNK>;

}  // namespace gemm_dispatch::hopper
