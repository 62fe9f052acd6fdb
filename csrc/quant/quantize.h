// Quantises activations, to fp8_block, fp8 or int8.
#pragma once

#include "common/step.h"

namespace gemm_dispatch::quant {

// `rows` and `cols` are positive. The values and scales are contiguous and 16-byte aligned.
// `capacity` and any counts are a Mask's. With `row_tokens`, row r is made from x[row_tokens[r]].
using Quantize = Step<const void* /*x*/, const int* /*counts*/, const int* /*row_tokens*/,
                      uint8_t* /*values*/, float* /*scales*/>;
// With `is_settled` it runs beside the previous kernel, a layer's sort, which has waited for x.
Quantize plan_quantize(Quantization to, DType dtype, int rows, int capacity, int cols,
                       TokenLayout x, bool is_settled);

}  // namespace gemm_dispatch::quant
