#include "hopper/instances/quantized.cuh"

namespace gemm_dispatch::hopper {

template struct QuantizedKernels<DType::kBFloat16, Format::kInt4Fp8>;
template struct QuantizedKernels<DType::kFloat16, Format::kInt4Fp8>;

}  // namespace gemm_dispatch::hopper
