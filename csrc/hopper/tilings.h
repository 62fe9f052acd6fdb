// The tile shapes that are compiled. backends/hopper_model.py chooses among them.
#pragma once

#include <tuple>

#include "common/gemm.h"

namespace gemm_dispatch::hopper {

constexpr int kWarpgroup = 128;  // threads
constexpr int kSlab = 64;        // wgmma's fixed side, which takes weights
constexpr int kRowUnit = 8;      // its free side comes in multiples of this many rows of x

template <int Rows, int Cols, int Depth, int Stages, int LoadRows, int StoreRows, int StoreBuffers,
          int RowStep = kRowUnit>
struct Tiling {
  static constexpr int kRows = Rows;  // of x, at most: each tile pays only for those it has
  static constexpr int kCols = Cols;
  static constexpr int kDepth = Depth;  // of K, in one stage
  static constexpr int kStages = Stages;
  static constexpr int kLoadRows = LoadRows;          // of x, in one copy
  static constexpr int kStoreRows = StoreRows;        // of out, in one copy
  static constexpr int kStoreBuffers = StoreBuffers;  // for each consumer
  static constexpr int kRowStep = RowStep;            // a tile's rows are rounded up to this

  static constexpr int kConsumers = kCols > kSlab ? 2 : 1;  // warpgroups, side by side
  // A tile narrower than a slab wastes tensor cores to spread few weights over more blocks.
  static constexpr int kSlabCols = kCols < kSlab ? kCols : kSlab;
  static constexpr int kSlabs = kCols / kConsumers / kSlabCols;  // for each consumer

  static_assert(kRows % kLoadRows == 0 && kRows % kRowStep == 0 && kStoreRows % 16 == 0);
};

template <class First, class Second>
using Joined = decltype(std::tuple_cat(First{}, Second{}));

// Short tiles are bound by memory, which streams best in long runs along K. Tall ones are bound by
// the tensor cores and by power, and take as many sums as the registers hold.
// clang-format off
using Tilings = std::tuple<
    //     rows cols depth stages load store buffers
    Tiling< 32,  64,  256,   4,    16,  32,    4>,
    Tiling< 64, 128,  128,   4,    16,  64,    2>,
    Tiling<256, 128,   64,   4,    32,  64,    2>,
    Tiling<192, 256,   64,   3,    32,  64,    3>>;

// One more for weights stored [N, K]. In [K, N] it would use half of each line that it loads.
using NarrowTilings = std::tuple<
    Tiling< 32,  32,  256,   4,     8,  32,    4>>;

// More for a few rows and weights stored [K, N], whose long runs lie along N.
using TransposedTilings = std::tuple<
    Tiling< 16, 128,   64,   5,     8,  16,    2>,
    Tiling< 16, 256,   64,   6,     8,  16,    2>>;

// For a layer's first GEMM. With the gathering warpgroup a block starts at 128 registers a thread,
// and no single wgmma may need more.
using GatherTilings = std::tuple<
    Tiling< 64, 128,  128,   4,    16,  64,    2>,
    Tiling<192, 128,   64,   5,    16,  32,    3>,
    Tiling<176, 256,   64,   3,    16,  64,    3>>;
using NarrowGatherTilings = std::tuple<
    Tiling< 32,  32,  256,   4,    16,  32,    4>>;

// For a decode step's two GEMMs. Each takes over half of the shared memory, or two blocks could land
// on one multiprocessor while another stands empty.
using PairTiling =
    Tiling<  8,  64,  256,   4,     8,  16,    1>;
using WeightedSumTilings = std::tuple<PairTiling,
    Tiling<  8,  32,  256,   6,     8,  16,    1>>;

// Their epilogue holds a whole tile, and has no ring.
using UnalignedTilings = std::tuple<
    Tiling<128, 128,   64,   5,    32,  32,    1, 32>>;

template <Format>
struct QuantizedTilings;

// Each block of K is summed apart before it is scaled, which takes a third of the registers.
template <>
struct QuantizedTilings<Format::kFp8Block> {
  using Plain = std::tuple<
    Tiling< 32,  32,  512,   4,     8,  32,    4>,
    Tiling< 32,  64,  256,   8,    16,  32,    4>,
    Tiling< 64, 128,  256,   4,    16,  32,    3>,
    Tiling<160, 128,  128,   5,    32,  32,    4>,
    Tiling<112, 256,  128,   3,    56,  64,    4>,
    Tiling<120, 256,  128,   4,    24,  32,    3>>;
  using Gather = std::tuple<
    Tiling< 32,  64,  256,   8,    16,  32,    4>,
    Tiling< 16, 256,  256,   3,    16,  32,    1>,
    Tiling<112, 256,  128,   4,    16,  32,    1>>;
};

// The integer wgmma has only every other width.
template <>
struct QuantizedTilings<Format::kInt8> {
  using Plain = std::tuple<
    Tiling< 32,  32,  512,   4,    16,  32,    4, 16>,
    Tiling< 32,  64,  256,   8,    16,  32,    4, 16>,
    Tiling< 64, 128,  256,   4,    16,  32,    3, 16>,
    Tiling<256, 128,  128,   4,    32,  32,    3, 16>,
    Tiling<192, 256,  128,   3,    32,  64,    3, 16>>;
  using Gather = std::tuple<
    Tiling< 32,  64,  256,   8,    16,  32,    4, 16>,
    Tiling< 64, 128,  256,   4,    16,  64,    2, 16>,
    Tiling<160, 256,  128,   3,    16,  64,    3, 16>>;
};

// For int8 with a 32-bit result, or with weights stored [K, N].
using IntegerTilings = std::tuple<
    Tiling< 32,  64,  256,   8,    32,  32,    1, 32>,
    Tiling<256, 128,  128,   4,    32,  32,    1, 64>>;

// Widening keeps pace with memory only if two consumers take turns at it.
template <>
struct QuantizedTilings<Format::kInt4> {
  using Plain = std::tuple<
    Tiling< 32, 128,  256,   6,    16,  32,    2>,
    Tiling< 32, 256,  256,   4,    16,  32,    2>,
    Tiling<128, 256,  128,   4,    32,  32,    2, 16>>;
  using Gather = Plain;
};

template <>
struct QuantizedTilings<Format::kMxfp4> : QuantizedTilings<Format::kInt4> {};
// clang-format on

}  // namespace gemm_dispatch::hopper
