// The tile shapes that are compiled. backends/hopper.py chooses among them by name.
#pragma once

#include <string>
#include <tuple>

namespace gemm_dispatch::hopper {

constexpr int kWarpgroup = 128;  // threads
constexpr int kSlab = 64;  // wgmma's fixed side, and the 16-bit elements in a 128-byte swizzle

template <int Rows, int Cols, int Depth, int Stages, int LoadRows, int StoreRows, int StoreBuffers, int Consumers = 2, int Resident = 1>
struct Tiling {
  static constexpr int kRows = Rows;  // of x, at most: each tile pays only for those it has
  static constexpr int kCols = Cols;
  static constexpr int kDepth = Depth;  // of K, in one stage
  static constexpr int kStages = Stages;
  static constexpr int kLoadRows = LoadRows;          // of x, in one copy
  static constexpr int kStoreRows = StoreRows;        // of out, in one copy
  static constexpr int kStoreBuffers = StoreBuffers;  // for each consumer

  static constexpr int kConsumers = Consumers;  // warpgroups, side by side along the columns
  static constexpr int kResident = Resident;
  static constexpr int kSlabs = kCols / kConsumers / kSlab;  // for each consumer
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;

  static_assert(kRows % kLoadRows == 0 && kRows % 16 == 0 && kStoreRows % 16 == 0);

  static std::string name() { 
    std::string s = std::to_string(kRows) + "x" + std::to_string(kCols);
    for (int v : {Depth, Stages, LoadRows, StoreRows, StoreBuffers, Consumers, Resident}) s += "." + std::to_string(v);
    return s; }
};

#ifdef GD_ALL
using Tilings = std::tuple<
Tiling<16, 64, 128, 5, 8, 16, 2, 1, 2>,
Tiling<16, 64, 256, 2, 8, 16, 2, 1, 2>,
Tiling<32, 64, 256, 4, 16, 32, 4, 1>,
Tiling<32, 128, 128, 5, 16, 32, 3>,
Tiling<64, 128, 128, 4, 16, 64, 2>,
Tiling<128, 128, 64, 6, 32, 64, 2>,
Tiling<128, 256, 64, 4, 32, 64, 2>,
Tiling<160, 256, 64, 4, 32, 32, 2>,
Tiling<192, 256, 64, 3, 32, 64, 3>,
Tiling<256, 128, 64, 4, 64, 64, 2>,
Tiling<256, 128, 64, 4, 32, 64, 2>>;
#else
using Tilings = std::tuple<Tiling<64, 128, 128, 4, 16, 64, 2>, Tiling<32, 64, 256, 4, 16, 32, 4, 1>>;
#endif

}  // namespace gemm_dispatch::hopper
