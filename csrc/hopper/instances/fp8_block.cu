#include "hopper/instances/quantized.cuh"

namespace gemm_dispatch::hopper {

template struct QuantizedKernels<Format::kFp8Block>;

}  // namespace gemm_dispatch::hopper
