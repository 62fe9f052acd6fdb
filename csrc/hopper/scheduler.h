// Numbers the tiles of a grouped GEMM. Plain C++, so that the host tests compile it too.
//
// Groups follow one another. Inside a group the numbers run down a band of row tiles before moving
// right, so the blocks at work at one moment cover a compact patch and share its operands in L2:
//
//            columns ->
//   band 0   0  3  6  9
//            1  4  7 10
//            2  5  8 11
//   band 1  12 14 16 18
//           13 15 17 19
#pragma once

#include "common/row_tiles.h"
#include "hopper/tile.h"

namespace gemm_dispatch::hopper {

template <class Tiling>
class GroupScheduler {
 public:
  using Storage = RowTiles<Tiling::kRows>;

  GroupScheduler(const GemmShape& shape, const GemmOperands& operands, Cluster cluster)
      : groups_(Groups::of(shape, operands.counts)),
        cluster_(cluster),
        col_tiles_(ceil_div(shape.n, Tiling::kCols * cluster.multicast)),
        steps_(ceil_div(shape.k, Tiling::kDepth)) {}

  // No routing makes more than this.
  int64_t max_size() const { return groups_.max_tiles(Tiling::kRows) * col_tiles_; }

  template <class Team>
  GD_HOST_DEVICE void prepare(Storage& table, Team team) const {
    table.build(groups_, team);
  }

  // The part of cluster-wide tile `index` that falls to block `rank`; the end after the last.
  GD_HOST_DEVICE Tile tile(const Storage& table, int index, int rank) const {
    if (index / col_tiles_ >= table.size(groups_)) return {};
    const Group group = table.find(groups_, index / col_tiles_);
    const int row_tiles = ceil_div(group.rows, Tiling::kRows);
    const bool is_tail = group.index == groups_.size;

    // Walk the bands.
    const int in_group = index - group.first_tile * col_tiles_;
    const int band_height = ceil_div(row_tiles, ceil_div(row_tiles, kMaxBandHeight));
    const int band_top = in_group / (band_height * col_tiles_) * band_height;
    const int in_band = in_group - band_top * col_tiles_;
    const int height = lesser(band_height, row_tiles - band_top);
    const int row_tile = band_top + in_band % height, col_tile = in_band / height;

    // 520 rows become 176 + 176 + 168, not 256 + 256 + 8: tiles that read the same weights then
    // keep pace, and none is so narrow that it starves the tensor cores.
    const Share units = share(ceil_div(group.rows, kRowUnit), row_tiles, row_tile);
    const int skipped = units.first * kRowUnit;
    const Share steps = share(is_tail ? 0 : steps_, cluster_.k_split, rank % cluster_.k_split);

    return {group.index,
            groups_.grouping == Grouping::kUniform ? group.index : 0,
            group.first_row + skipped,
            lesser(units.size * kRowUnit, group.rows - skipped),
            (col_tile * cluster_.multicast + rank % cluster_.multicast) * Tiling::kCols,
            steps.first,
            steps.size,
            is_tail,
            row_tiles > 1};
  }

 private:
  static constexpr int kMaxBandHeight = 3072 / Tiling::kRows;

  struct Share {
    int first, size;
  };

  // One of `parts` nearly equal parts of `total`.
  GD_HOST_DEVICE static Share share(int total, int parts, int part) {
    const int least = total / parts, extra = total % parts;
    return {part * least + lesser(part, extra), least + (part < extra)};
  }

  Groups groups_;
  Cluster cluster_;
  int col_tiles_, steps_;
};

}  // namespace gemm_dispatch::hopper
