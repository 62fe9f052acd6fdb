// The kernels are compiled in one file per element type and weight layout, to build in parallel.
#pragma once

#include "common/plan.h"
#include "hopper/tile.h"

namespace gemm_dispatch::hopper {

enum class WeightsStored { kNK, kKN };

template <DType kType, WeightsStored kStored>
std::unique_ptr<Plan> plan_instance(const GemmShape& shape, const std::string& tile, Cluster cluster);

}  // namespace gemm_dispatch::hopper
