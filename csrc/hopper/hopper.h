// The persistent TMA + wgmma kernel. kernel.cuh is the place to start reading.
#pragma once

#include "common/plan.h"

namespace gemm_dispatch::hopper {

// `tile` names one of tilings.h's. The blocks of a cluster either share their rows of x
// (`multicast` of them) or divide K (`k_split` of them); 1 and 1 means no cluster.
std::unique_ptr<Plan> plan(const GemmShape& shape, const std::string& tile, int multicast,
                           int k_split);

}  // namespace gemm_dispatch::hopper
