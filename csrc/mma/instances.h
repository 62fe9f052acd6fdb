// The kernels for each kind of operand, which instances/ compiles a file at a time.
#pragma once

#include <optional>

#include "mma/mma.h"

namespace gemm_dispatch::mma {

struct Request {
  const GemmShape& shape;
  std::optional<moe::Activation> activation;
  int rows, cols;
};

template <Format kWeights>
std::unique_ptr<Plan> plan_format(const Request& request);

}  // namespace gemm_dispatch::mma
