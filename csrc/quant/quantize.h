// Quantises activations, to fp8_block or int8.
#pragma once

#include "common/step.h"

namespace gemm_dispatch::quant {

// `rows` and `cols` are positive. The values and scales are contiguous and 16-byte aligned.
// `capacity` and any counts are a Mask's.
using Quantize =
    Step<const void* /*x*/, const int* /*counts*/, uint8_t* /*values*/, float* /*scales*/>;
Quantize plan_quantize(Format format, DType dtype, int rows, int capacity, int cols, TokenLayout x);

}  // namespace gemm_dispatch::quant
