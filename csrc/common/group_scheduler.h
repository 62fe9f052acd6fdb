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
#include "common/tile.h"

namespace gemm_dispatch {

template <class Tiling>
class GroupScheduler {
 public:
  using Storage = RowTiles<Tiling::kRows>;

  GroupScheduler(const GemmShape& shape, const GemmOperands& operands, Cluster cluster,
                 int clusters)
      : groups_(Groups::of(shape, operands.counts)),
        cluster_(cluster),
        col_tiles_(ceil_div(shape.n, Tiling::kCols * cluster.multicast)),
        clusters_(clusters),
        steps_(ceil_div(shape.k, Tiling::kDepth)),
        early_groups_(count_early_groups()),
        is_settled_(shape.has_settled_counts) {}

  // Whether prepare() need not wait for the previous kernel.
  GD_HOST_DEVICE bool is_settled() const { return is_settled_; }

  // No routing makes more tiles than this.
  int64_t max_size() const { return groups_.max_tiles(Tiling::kRows) * col_tiles_; }

  // About how many tiles prepare() reports.
  int64_t early_tiles() const { return lesser<int64_t>(kEarlyWaves * clusters_, max_size()); }

  // Finding a first tile takes over a microsecond from the moment the counts arrive, in which
  // memory would stand idle. So `wanted(group, first_col)` hears at once of the tiles that the
  // first waves are likely to have. Each comes up in one cluster, seldom the one that will compute
  // it.
  template <class Scan, class Wanted>
  GD_HOST_DEVICE void prepare(Storage& table, Scan&& scan, int cluster, int, Wanted wanted) const {
    table.build(groups_, scan, [&](int group) {
      if (group >= early_groups_) return;
      const int turn = (cluster + unsigned(group) * col_tiles_) & INT32_MAX;
      const int col_tile = turn - turn / clusters_ * clusters_;
      if (col_tile < col_tiles_) wanted(group, col_tile * cluster_.multicast * Tiling::kCols);
    });
  }

  GD_HOST_DEVICE int size(const Storage& table) const { return table.size(groups_) * col_tiles_; }

  // The part of a cluster's tile, numbered below size(), that falls to its block `rank`.
  GD_HOST_DEVICE Tile tile(const Storage& table, int index, int rank) const {
    const Group group = table.find(groups_, index / col_tiles_);
    const bool is_tail = group.index == groups_.size;
    Place place{{0, group.rows}, index - group.first_tile * col_tiles_};
    if (group.rows > Tiling::kRows) place = place_in_bands(group.rows, place.col_tile);

    Share steps{0, is_tail ? 0 : steps_};
    if (cluster_.k_split > 1) steps = share(steps.size, cluster_.k_split, rank);
    if (cluster_.multicast > 1) place.col_tile = place.col_tile * cluster_.multicast + rank;

    return {group.index,
            group.index & ~groups_.packed,
            group.first_row + place.rows.first,
            place.rows.size,
            place.col_tile * Tiling::kCols,
            steps.first,
            steps.size,
            is_tail};
  }

 private:
  static constexpr int kMaxBandHeight = 3072 / Tiling::kRows, kEarlyWaves = 3;

  struct Share {
    int first, size;
  };

  struct Place {
    Share rows;
    int col_tile;
  };

  // The groups that the early tiles fall in, if the rows are spread evenly. Masked groups are
  // seldom full, so each is taken to be one tile high.
  int count_early_groups() const {
    const bool is_masked = !groups_.packed && !groups_.is_uniform;
    if (is_masked) return int(ceil_div<int64_t>(early_tiles(), col_tiles_));
    return int(ceil_div(groups_.size * early_tiles(), max_size()));
  }

  // Where a group's `index`-th tile lies.
  GD_HOST_DEVICE Place place_in_bands(int rows, int index) const {
    const int row_tiles = ceil_div(rows, Tiling::kRows);
    const int band_height = ceil_div(row_tiles, ceil_div(row_tiles, kMaxBandHeight));
    const int band_top = index / col_tiles_ / band_height * band_height;
    const int in_band = index - band_top * col_tiles_;
    const int height = lesser(band_height, row_tiles - band_top);

    // 520 rows become 176 + 176 + 168, not 256 + 256 + 8: tiles that read the same weights then
    // keep pace, and none is so narrow that it starves the tensor cores.
    constexpr int kStep = Tiling::kRowStep;
    const Share units = share(ceil_div(rows, kStep), row_tiles, band_top + in_band % height);
    const int first = units.first * kStep;
    return {{first, lesser(units.size * kStep, rows - first)}, in_band / height};
  }

  // One of `parts` nearly equal parts of `total`.
  GD_HOST_DEVICE static Share share(int total, int parts, int part) {
    const int least = total / parts, extra = total % parts;
    return {part * least + lesser(part, extra), least + (part < extra)};
  }

  Groups groups_;
  Cluster cluster_;
  Divisor col_tiles_, clusters_;
  int steps_, early_groups_;
  bool is_settled_;
};

}  // namespace gemm_dispatch
