// Describes the activation between a layer's two GEMMs. gate.h computes it.
#pragma once

#include <cmath>

namespace gemm_dispatch::moe {

enum class Function { kSilu, kSiluThenClamp, kSitu, kGelu, kGeluTanh, kRelu2 };

// Where w13 keeps gate and up. Only kRelu2 has no gate.
enum class Gating { kHalves, kInterleaved, kNone };

// As the Python record of this name defines it.
struct Activation {
  Function function;
  Gating gating;
  double alpha = 1;
  float limit = INFINITY, offset = 0, up_limit = limit;
};

}  // namespace gemm_dispatch::moe
