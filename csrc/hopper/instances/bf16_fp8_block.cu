#include "hopper/instances/quantized.cuh"

namespace gemm_dispatch::hopper {

template struct QuantizedKernels<DType::kBFloat16, Format::kFp8Block>;

}  // namespace gemm_dispatch::hopper
