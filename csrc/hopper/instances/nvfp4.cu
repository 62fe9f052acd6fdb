#include "hopper/instances/quantized.cuh"

namespace gemm_dispatch::hopper {

template struct QuantizedKernels<Format::kNvfp4>;

}  // namespace gemm_dispatch::hopper
