// The persistent TMA + wgmma kernel. kernel.cuh is the place to start reading.
#pragma once

#include "common/plan.h"
#include "hopper/tile.h"

namespace gemm_dispatch::hopper {

struct Variant {
  int rows, cols;  // of one of tilings.h's tiles
  Cluster cluster;
  bool on_demand;  // how tiles are dealt: see dealer.cuh
};

std::unique_ptr<Plan> plan(const GemmShape& shape, int rows, int cols, int multicast, int k_split,
                           bool on_demand);

}  // namespace gemm_dispatch::hopper
