// Where operands lie. Plain C++, so that the host tests compile it too.
#pragma once

#include "mma/tilings.h"

namespace gemm_dispatch::mma {

constexpr int kChunk = 16;  // bytes

// Lines of chunks in shared memory. A warp reads lines kSpread apart, a run of kRun chunks from
// each, so chunks change places within 128 bytes to put those runs in different banks.
template <int Lines, int LineBytes, int kSpread, int kRun = 1>
struct alignas(128) Panel {
  static constexpr int kLines = Lines, kChunks = LineBytes / kChunk;
  static_assert(kSpread * kChunks % 8 == 0);

  uint8_t bytes[Lines * LineBytes];

  GD_HOST_DEVICE static constexpr int offset(unsigned line, unsigned chunk) {
    return ((line * kChunks + chunk) ^ (line / kSpread * kRun % 8)) * kChunk;
  }

  // offset(line + lines, chunk + chunks), given offset(line, chunk) or its address, if neither sum
  // carries. For constants it takes one instruction at most.
  GD_HOST_DEVICE static constexpr unsigned moved(unsigned from, int lines, int chunks) {
    const unsigned step = offset(lines, chunks);
    return (from ^ step % 128) + step / 128 * 128;
  }
};

template <class Tiling>
using RowsPanel = Panel<Tiling::kRows, Tiling::kLine, 1>;

// A line is a column's weights.
template <class Tiling, int kBits>
using RowMajorPanel = Panel<Tiling::kCols, Tiling::kDepth * kBits / 8, kOwnCols>;

// One of bf12's planes, of which a quad reads two chunks at once.
template <class Tiling>
using PlanePanel = Panel<Tiling::kCols, Tiling::kDepth / 2, kOwnCols, 2>;

// A line is one k of every column.
template <class Tiling, int kBytes>
using ColumnMajorPanel = Panel<Tiling::kDepth, Tiling::kCols * kBytes, 4 / kBytes, 2>;

// Which row of the weights each of a tile's columns is. A thread's four are two pairs of
// neighbouring rows: four in all, or two gates and then their ups, if those lie in halves.
class Columns {
 public:
  Columns(int n, bool has_halves) : step_(has_halves ? 2 : 4), far_(has_halves ? n / 2 : 2) {}

  GD_HOST_DEVICE bool has_halves() const { return step_ == 2; }

  GD_HOST_DEVICE int source(unsigned col) const {
    return col / 4 * step_ + col % 2 + col / 2 % 2 * far_;
  }

  // What lies with N contiguous is staged in its own order: all a tile's gates, then their ups.
  GD_HOST_DEVICE int place(unsigned col, int tile_cols) const {
    return has_halves() ? col / 4 * 2 + col % 2 + col / 2 % 2 * (tile_cols / 2) : col;
  }

  GD_HOST_DEVICE int source_at(int place, int first_col, int tile_cols) const {
    const int half = tile_cols / 2;
    return has_halves() ? first_col / 2 + place % half + place / half * far_ : first_col + place;
  }

 private:
  int step_, far_;
};

}  // namespace gemm_dispatch::mma
