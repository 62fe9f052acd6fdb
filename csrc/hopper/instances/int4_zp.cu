#include "hopper/instances/quantized.cuh"

namespace gemm_dispatch::hopper {

template struct QuantizedKernels<Format::kInt4Zp>;

}  // namespace gemm_dispatch::hopper
