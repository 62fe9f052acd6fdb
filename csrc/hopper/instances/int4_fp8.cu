#include "hopper/instances/quantized.cuh"

namespace gemm_dispatch::hopper {

template struct QuantizedKernels<Format::kInt4Fp8>;

}  // namespace gemm_dispatch::hopper
