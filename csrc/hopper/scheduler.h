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

#include <climits>

#include "common/row_tiles.h"
#include "hopper/tile.h"

namespace gemm_dispatch::hopper {

template <class Tiling>
class GroupScheduler {
 public:
  using Storage = RowTiles<Tiling::kRows>;

  GroupScheduler(const GemmShape& shape, const GemmOperands& operands, Cluster cluster, int clusters)
      : groups_(Groups::of(shape, operands.counts)),
        cluster_(cluster),
        col_tiles_(ceil_div(shape.n, Tiling::kCols * cluster.multicast)),
        clusters_(clusters),
        steps_(ceil_div(shape.k, Tiling::kDepth)),
        early_groups_(count_early_groups()) {}

  // No routing makes more tiles than this.
  int64_t max_size() const { return groups_.max_tiles(Tiling::kRows) * col_tiles_; }

  template <class Scan>
  GD_HOST_DEVICE void prepare(Storage& table, Scan&& scan) const {
    table.build(groups_, scan);
  }

  GD_HOST_DEVICE int size(const Storage& table) const { return table.size(groups_) * col_tiles_; }

  // The part of a cluster's tile, numbered below size(), that falls to its block `rank`.
  GD_HOST_DEVICE Tile tile(const Storage& table, int index, int rank) const {
    const Group group = table.find(groups_, index / col_tiles_);
    Place place{{0, group.rows}, index - group.first_tile * col_tiles_};
    if (group.rows > Tiling::kRows) place = place_in_bands(group.rows, place.col_tile);
    return tile_at(group.index, group.first_row, place, rank);
  }

  // Visits tiles that the first wave is likely to want, straight from one chunk's counts. Finding
  // the real ones takes a microsecond more, in which memory would stand idle. Over all clusters and
  // chunks each tile comes up once, though seldom in the cluster that will compute it.
  template <class Visit>
  GD_HOST_DEVICE void guess_first_tiles(int chunk, int cluster, int rank, Visit visit) const {
    if (groups_.is_uniform) return;
    const int first = chunk * chunk_size(groups_);
    GD_KEEP_LOOP
    for (int group = first; group < lesser(first + chunk_size(groups_), groups_.size); ++group) {
      // Every count is read, which also brings it into L1 for prepare().
      const bool claims_rows = groups_.claims_rows(group);
      const int turn = (cluster + unsigned(group) * col_tiles_) & INT_MAX;
      const int col_tile = turn - turn / clusters_ * clusters_;
      if (claims_rows & (group < early_groups_) & (col_tile < col_tiles_)) {
        visit(tile_at(group, 0, {{0, 1}, col_tile}, rank));
      }
    }
  }

 private:
  static constexpr int kMaxBandHeight = 3072 / Tiling::kRows;

  struct Share {
    int first, size;
  };

  struct Place {
    Share rows;
    int col_tile;
  };

  // The groups whose tiles fill the first wave, if the rows are spread evenly.
  int count_early_groups() const {
    return int(ceil_div(groups_.size * lesser<int64_t>(clusters_, max_size()), max_size()));
  }

  GD_HOST_DEVICE Tile tile_at(int group, int first_row, Place place, int rank) const {
    const bool is_tail = group == groups_.size;
    Share steps{0, is_tail ? 0 : steps_};
    if (cluster_.k_split > 1) steps = share(steps.size, cluster_.k_split, rank);
    if (cluster_.multicast > 1) place.col_tile = place.col_tile * cluster_.multicast + rank;
    return {group,
            groups_.is_uniform ? group : 0,
            first_row + place.rows.first,
            place.rows.size,
            place.col_tile * Tiling::kCols,
            steps.first,
            steps.size,
            is_tail};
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
    const Share units = share(ceil_div(rows, kRowUnit), row_tiles, band_top + in_band % height);
    const int first = units.first * kRowUnit;
    return {{first, lesser(units.size * kRowUnit, rows - first)}, in_band / height};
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
};

}  // namespace gemm_dispatch::hopper
