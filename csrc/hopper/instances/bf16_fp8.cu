#include "hopper/instances/quantized.cuh"

namespace gemm_dispatch::hopper {

template struct QuantizedKernels<DType::kBFloat16, Format::kFp8>;

}  // namespace gemm_dispatch::hopper
