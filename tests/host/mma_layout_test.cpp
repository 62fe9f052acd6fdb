// The mma kernel's panels lose no chunk and have no bank conflict, and its columns lose no weight.
#include <cstdio>
#include <cstdlib>
#include <set>

#include "mma/layout.h"

#define EXPECT(condition) \
  ((condition) ? void() : (std::printf("%s: %s\n", __PRETTY_FUNCTION__, #condition), std::exit(1)))

namespace gemm_dispatch::mma {
namespace {

// Shared memory serves 128 bytes at once, if they lie in different banks.
template <class OffsetOf>
bool is_one_access(int lane_bytes, OffsetOf offset_of) {
  std::set<int> banks;
  for (int lane = 0; lane < 128 / lane_bytes; ++lane) banks.insert(offset_of(lane) % 128);
  return int(banks.size()) == 128 / lane_bytes;
}

template <class Panel>
void check_copies() {
  constexpr int kAll = Panel::kLines * Panel::kChunks;
  const auto offset = [](int i) { return Panel::offset(i / Panel::kChunks, i % Panel::kChunks); };
  std::set<int> offsets;
  for (int i = 0; i < kAll; ++i) offsets.insert(offset(i));
  EXPECT(offsets.size() == kAll && *offsets.rbegin() == sizeof(Panel) - kChunk);

  for (int first = 0; first < kAll; first += 8)
    EXPECT(is_one_access(kChunk, [&](int lane) { return offset(first + lane); }));

  for (int i = 0; i < kAll; ++i) {
    for (int step = 1; step < kAll; step *= 2) {
      const int moved = Panel::moved(offset(i), step / Panel::kChunks, step % Panel::kChunks);
      EXPECT((i & step) || moved == offset(i + step));
    }
  }
}

// ldmatrix reads one chunk of each of eight lines at once.
template <class Panel>
void check_lines(int spread) {
  check_copies<Panel>();
  for (int line = 0; line < Panel::kLines; ++line) {
    if (line / spread % 8 != 0) continue;
    for (int chunk = 0; chunk < Panel::kChunks; ++chunk)
      EXPECT(is_one_access(kChunk, [&](int i) { return Panel::offset(line + i * spread, chunk); }));
  }
}

// A quad reads its four columns, and each of its lanes at another word's k.
template <class Tiling, int kBytes>
void check_column_major() {
  using Panel = ColumnMajorPanel<Tiling, kBytes>;
  constexpr int kWordDepth = 4 / kBytes, kLaneBytes = kOwnCols * kBytes;
  check_copies<Panel>();
  for (int k = 0; k < Tiling::kDepth; ++k) {
    if (k / kWordDepth % 4 != 0) continue;
    for (int first = 0; first < Tiling::kCols * kBytes; first += 32) {
      EXPECT(is_one_access(kLaneBytes, [&](int lane) {
        const int byte = first + lane / 4 * kLaneBytes;
        return Panel::offset(k + lane % 4 * kWordDepth, byte / kChunk) + byte % kChunk;
      }));
    }
  }
}

// A quad reads 32 bytes of each of its columns in turn.
template <class Tiling>
void check_planes() {
  using Panel = PlanePanel<Tiling>;
  check_copies<Panel>();
  for (int line = 0; line < Panel::kLines; ++line) {
    if (line / kOwnCols % 4 != 0) continue;
    EXPECT(is_one_access(8, [&](int lane) {
      return Panel::offset(line + lane / 4 * kOwnCols, lane % 4 / 2) + lane % 2 * 8;
    }));
  }
}

template <MainloopKind kMainloop, int kXBytes, int kWeightBits>
void check_panels() {
  for_each_tiling<kMainloop, kXBytes>([](auto tiling) {
    using Tiling = decltype(tiling);
    check_lines<RowsPanel<Tiling>>(1);
    check_lines<RowMajorPanel<Tiling, kWeightBits>>(kOwnCols);
    if constexpr (kMainloop == MainloopKind::kPlain) check_column_major<Tiling, kXBytes>();
  });
}

void check_columns(int n, int tile_cols) {
  const Columns plain(n, false), halves(n, true);
  std::set<int> sources;
  for (int col = 0; col < n; ++col) {
    EXPECT(plain.source(col) == col);
    // The first two of a thread's four are the gates of two outputs, and the others their ups.
    const int output = col / kOwnCols * 2 + col % 2;
    EXPECT(halves.source(col) == (col % kOwnCols < 2 ? output : n / 2 + output));
    sources.insert(halves.source(col));

    const int in_tile = col % tile_cols;
    for (const Columns& columns : {plain, halves}) {
      const int place = columns.place(in_tile, tile_cols);
      EXPECT(place < tile_cols);
      EXPECT(columns.source_at(place, col - in_tile, tile_cols) == columns.source(col));
    }
  }
  EXPECT(int(sources.size()) == n && *sources.rbegin() == n - 1);
}

}  // namespace
}  // namespace gemm_dispatch::mma

int main() {
  using namespace gemm_dispatch::mma;
  check_panels<MainloopKind::kPlain, 2, 16>();
  check_panels<MainloopKind::kPlain, 1, 8>();
  check_panels<MainloopKind::kNibble, 2, 4>();
  for_each_tiling<MainloopKind::kBf12, 2>([](auto tiling) { check_planes<decltype(tiling)>(); });
  check_panels<MainloopKind::kFp8, 1, 8>();
  check_panels<MainloopKind::kFp8, 1, 4>();
  for (const int n : {4, 128, 720, 1536}) check_columns(n, 128), check_columns(n, 256);
}
