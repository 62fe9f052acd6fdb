#include "hopper/instances/quantized.cuh"

namespace gemm_dispatch::hopper {

template struct QuantizedKernels<Format::kBf12>;

}  // namespace gemm_dispatch::hopper
