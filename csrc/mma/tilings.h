// What a line of tiles.def means. That file lies in the Python package, which reads it too.
//
// A warp's share of a tile is a few bands of rows by one or two strips of columns. Bands are dealt
// in turn, so that the warps of a short tile still have equal work:
//
//              strip 0  strip 1  strip 2  strip 3
//   band 0    |     warp 0      |     warp 1      |
//   band 1    |     warp 2      |     warp 3      |
//   band 2    |     warp 0      |     warp 1      |
#pragma once

#include "common/gemm.h"

namespace gemm_dispatch::mma {

constexpr int kBand = 16, kStrip = 32;
constexpr int kOwnCols = 4;  // of each strip, for a thread; they are neighbours
constexpr int kSlice = 32;   // the bytes of a row of x that one instruction takes

enum class MainloopKind { kPlain, kNibble, kBf12, kFp8 };

template <int XBytes, int Rows, int Cols, int Line, int Down, int Across, int Resident, int KB>
struct Tiling {
  static constexpr int kRows = Rows;  // of x, at most: each tile pays only for those it has
  static constexpr int kCols = Cols;
  static constexpr int kLine = Line;  // the bytes of a row of x in one stage
  static constexpr int kDepth = Line / XBytes, kSlices = Line / kSlice;

  static constexpr int kDown = Down, kAcross = Across, kThreads = 32 * Down * Across;
  static constexpr int kResident = Resident;  // the blocks that a multiprocessor has registers for
  static constexpr int kSharedBytes = KB << 10;  // it has as many stages as fit

  static constexpr int kBands = Rows / Down / kBand, kStrips = Cols / Across / kStrip;  // of a warp
  static constexpr int kSlabs = 2 * kStrips;  // of 16 columns, an instruction's
  // The mainloop is compiled for up to four heights.
  static constexpr int kBandStep = ceil_div(kBands, 4), kRowStep = kBandStep * Down * kBand;

  static_assert(Rows % kRowStep == 0 && Cols == Across * kStrips * kStrip);
};

template <MainloopKind kWanted, int kXBytes, class Visit>
void for_each_tiling(Visit visit) {
#define TILE(mainloop, ...) \
  if constexpr (MainloopKind::mainloop == kWanted) visit(Tiling<kXBytes, __VA_ARGS__>{});
#include "../../gemm_dispatch/backends/mma/tiles.def"
#undef TILE
}

}  // namespace gemm_dispatch::mma
