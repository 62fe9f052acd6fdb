// The kernels are compiled in one file per element type and weight layout, to build in parallel.
#pragma once

#include "hopper/hopper.h"

namespace gemm_dispatch::hopper {

enum class WeightsStored { kNK, kKN };

template <DType kType, WeightsStored kStored>
std::unique_ptr<Plan> plan_instance(const GemmShape& shape, const Variant& variant);

}  // namespace gemm_dispatch::hopper
