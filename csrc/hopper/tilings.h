// What a line of tiles.def means. That file lies in the Python package, which reads it too.
#pragma once

#include "common/gemm.h"

namespace gemm_dispatch::hopper {

constexpr int kWarpgroup = 128;  // threads
constexpr int kSlab = 64;        // wgmma's fixed side, which takes weights
constexpr int kRowUnit = 8;      // its free side comes in multiples of this many rows of x

enum class MainloopKind {
  kWgmma,
  kFp8,
  kInt8,
  kNibble,
  kZeroPoint,
  kWideFp8,
  kRowFp8,
  kNibbleFp8,
  kBf12
};

// Whether a mainloop multiplies weights in a format.
constexpr bool takes(MainloopKind mainloop, Format weights) {
  switch (mainloop) {
    case MainloopKind::kWgmma:
      return weights == Format::kPlain;
    case MainloopKind::kFp8:
      return weights == Format::kFp8Block;
    case MainloopKind::kWideFp8:
      return weights == Format::kFp8Block || weights == Format::kFp8;
    case MainloopKind::kRowFp8:
      return weights == Format::kFp8;
    case MainloopKind::kInt8:
      return weights == Format::kInt8;
    case MainloopKind::kNibble:
      return weights == Format::kInt4 || weights == Format::kMxfp4 || weights == Format::kNvfp4;
    case MainloopKind::kZeroPoint:
      return weights == Format::kInt4Zp;
    case MainloopKind::kNibbleFp8:
      return weights == Format::kInt4Fp8 || weights == Format::kMxfp4Fp8;
    case MainloopKind::kBf12:
      return weights == Format::kBf12;
  }
  return false;
}

// The kernels that a tile is compiled into. Weights are stored [N, K] unless the name says KN.
enum Use : unsigned {
  kGemm = 1 << 0,
  kGemmKN = 1 << 1,
  kFewRowsKN = 1 << 2,       // offered only for a dense GEMM of up to 16 rows
  kUnaligned = 1 << 3,       // an out that TMA cannot store; either layout
  kDirectStores = 1 << 4,    // int8 with a 32-bit result
  kDirectStoresKN = 1 << 5,  // int8 with any result
  kGather = 1 << 6,          // a sorted layer's first GEMM, which has no clusters
  kGatherKN = 1 << 7,        // with gate and up interleaved
  kGatherHalves = 1 << 11,   // [K, N] too
  kPairs = 1 << 8,           // a decode step's first GEMM; either layout
  kWeightedSum = 1 << 9,     // and its second
  kCopied = 1 << 10,  // a sorted layer's first GEMM, with a gate, on rows that were gathered for it
};

// How a tile may be run besides in turn. All but a split of K are chosen at run time alone.
enum Way : unsigned { kNoOther = 0, kDynamic = 1, kMulticast = 2, kSplit2 = 4, kSplit4 = 8 };

template <MainloopKind Mainloop, int Rows, int Cols, int Depth, int Stages, int LoadRows,
          int StoreRows, int StoreBuffers, int RowStep, int Crew, unsigned Uses, unsigned Ways>
struct Tiling {
  static constexpr MainloopKind kMainloop = Mainloop;
  static constexpr unsigned kUses = Uses;
  static constexpr int kRows = Rows;  // of x, at most: each tile pays only for those it has
  static constexpr int kUnits = Rows / kRowUnit;
  static constexpr int kCols = Cols;
  static constexpr int kDepth = Depth;  // of K, in one stage
  static constexpr int kStages = Stages;
  static constexpr int kLoadRows = LoadRows;          // of x, in one copy
  static constexpr int kStoreRows = StoreRows;        // of out, in one copy
  static constexpr int kStoreBuffers = StoreBuffers;  // for each consumer
  static constexpr int kRowStep = RowStep;            // a tile's rows are rounded up to this

  static constexpr bool kSplitsK = Ways & (kSplit2 | kSplit4);

  // The consumer warpgroups on a multiprocessor. They lie side by side, in two blocks if the tile
  // is too narrow for all.
  static constexpr int kCrew = Crew, kConsumers = lesser(Crew, ceil_div(Cols, kSlab));
  static constexpr int kResident = kCrew / kConsumers;
  // A tile narrower than a slab wastes tensor cores to spread few weights over more blocks.
  static constexpr int kSlabCols = kCols < kSlab ? kCols : kSlab;
  static constexpr int kSlabs = kCols / kConsumers / kSlabCols;  // for each consumer

  // Whether rows of x take wgmma's fixed side, and the consumers lie one above the other.
  static constexpr bool kIsWide = Mainloop == MainloopKind::kWideFp8;

  // Whether the sums and the weights that are being widened leave a consumer none to spare.
  static constexpr bool kFillsRegisters = Mainloop == MainloopKind::kNibbleFp8 ? Rows > 32
                                          : Crew > 2 ? Rows > 64
                                                     : Mainloop == MainloopKind::kBf12&& kSlabs > 1;

  // For kernels that few models need. A tall tile then has half the widths, which halves its code.
  using Coarse =
      Tiling<Mainloop, Rows, Cols, Depth, Stages, LoadRows, StoreRows, StoreBuffers,
             (Rows > 64 && Rows % (2 * RowStep) == 0 ? 2 : 1) * RowStep, Crew, Uses, Ways>;

  static_assert(kRows % kLoadRows == 0 && kRows % kRowStep == 0 && kStoreRows % 16 == 0);
};

template <class Visit>
void for_each_tiling(Visit visit) {
#define TILE(mainloop, ...) visit(Tiling<MainloopKind::mainloop, __VA_ARGS__>{});
#include "../../gemm_dispatch/backends/hopper/tiles.def"
#undef TILE
}

}  // namespace gemm_dispatch::hopper
