// Cuts every group's rows into tiles and finds the n-th one, from counts that only the device has.
#pragma once

#include "common/gemm.h"

namespace gemm_dispatch {

// The groups' boundaries. Counts cannot be trusted: a negative one is 0, an offset never moves
// backwards, and no group ends past the last row. One extra group, the tail, takes the rows that
// are left over, so that whoever writes the output zeroes them on the way.
struct Groups {
  const void* counts;
  int64_t stride;
  int size, rows;
  Grouping grouping;
  bool is_int64;

  GD_HOST_DEVICE static Groups of(const GemmShape& shape, const void* counts) {
    return {counts,     shape.counts_stride, shape.groups,
            shape.rows, shape.grouping,      shape.counts_are_int64};
  }

  GD_HOST_DEVICE int entry(int group) const {
    if (group >= size) return rows;
    const int64_t value = is_int64 ? static_cast<const int64_t*>(counts)[group * stride]
                                   : static_cast<const int32_t*>(counts)[group * stride];
    return static_cast<int>(lesser<int64_t>(greater<int64_t>(value, 0), rows));
  }

  // Where a group ends, given where it starts. Associative, so it can be scanned in parallel.
  GD_HOST_DEVICE int advance(int start, int entry) const {
    const unsigned sum = unsigned(start) + unsigned(entry);
    return grouping == Grouping::kOffsets ? greater(start, entry) : lesser<unsigned>(sum, rows);
  }

  // No routing makes more tiles than this.
  GD_HOST_DEVICE int64_t max_tiles(int tile_rows) const {
    if (grouping == Grouping::kUniform) return int64_t(size) * ceil_div(rows, tile_rows);
    const int64_t occupied = lesser<int64_t>(int64_t(size) + 1, rows);
    return occupied + (rows - occupied) / tile_rows;
  }
};

struct Group {
  int index;      // Groups::size for the tail
  int first_row;  // 0 for uniform groups, which the group stride tells apart
  int rows;
  int first_tile;
};

// A table of running totals that lives in shared memory. Each of its threads sums one chunk of
// consecutive groups, so its size does not depend on how many there are.
template <int kTileRows>
class RowTiles {
 public:
  static constexpr int kThreads = 128;

  // `team(step)` runs step(t) for every t below kThreads, then waits for all of them.
  template <class Team>
  GD_HOST_DEVICE void build(const Groups& groups, Team team) {
    if (groups.grouping == Grouping::kUniform) return;
    const int chunk = chunk_size(groups);

    team([&](int t) {
      int end = 0;
      for_each_entry(groups, t * chunk, chunk,
                     [&](int entry) { end = groups.advance(end, entry); });
      partial_[t] = end;
    });
    scan(team, row_end_, [&](int a, int b) { return groups.advance(a, b); });

    // Clamping makes a group's size depend on where it starts, hence a second pass.
    team([&](int t) {
      int start = before(row_end_, t), tiles = 0;
      for_each_entry(groups, t * chunk, chunk, [&](int entry) {
        const int end = groups.advance(start, entry);
        tiles += ceil_div(end - start, kTileRows);
        start = end;
      });
      partial_[t] = tiles;
    });
    scan(team, tile_end_, [](int a, int b) { return a + b; });
  }

  GD_HOST_DEVICE int size(const Groups& groups) const {
    if (groups.grouping == Grouping::kUniform) return int(groups.max_tiles(kTileRows));
    return tile_end_[kThreads - 1];
  }

  // The group that owns a tile below size().
  GD_HOST_DEVICE Group find(const Groups& groups, int tile) const {
    if (groups.grouping == Grouping::kUniform) {
      const int tiles = ceil_div(groups.rows, kTileRows);
      return {tile / tiles, 0, groups.rows, tile / tiles * tiles};
    }
    int t = 0;
    GD_UNROLL
    for (int step = kThreads / 2; step > 0; step /= 2) {
      if (tile_end_[t + step - 1] <= tile) t += step;
    }
    Group group{t * chunk_size(groups), before(row_end_, t), 0, before(tile_end_, t)};
    for (;; ++group.index) {
      group.rows = groups.advance(group.first_row, groups.entry(group.index)) - group.first_row;
      const int tiles = ceil_div(group.rows, kTileRows);
      if (tile < group.first_tile + tiles) return group;
      group.first_row += group.rows;
      group.first_tile += tiles;
    }
  }

 private:
  static constexpr int kSegment = 16, kBatch = 4;

  GD_HOST_DEVICE static int chunk_size(const Groups& groups) {
    return groups.size / kThreads + 1;  // with room for the tail
  }

  GD_HOST_DEVICE static int before(const int* ends, int t) { return t == 0 ? 0 : ends[t - 1]; }

  // Reads a batch before using any of it, so that its cache misses overlap. An entry of 0 changes
  // nothing, and neither does a second tail.
  template <class Visit>
  GD_HOST_DEVICE static void for_each_entry(const Groups& groups, int first, int count,
                                            Visit visit) {
    for (int done = 0; done < count; done += kBatch) {
      int entries[kBatch];
      GD_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        entries[i] = done + i < count ? groups.entry(first + done + i) : 0;
      }
      GD_UNROLL
      for (int i = 0; i < kBatch; ++i) visit(entries[i]);
    }
  }

  // Inclusive scan of partial_ in two rounds of independent reads. It needs no shuffles, so it
  // holds for any warp size.
  template <class Team, class Combine>
  GD_HOST_DEVICE void scan(Team team, int* ends, Combine combine) {
    team([&](int t) {
      int total = 0;
      GD_UNROLL
      for (int i = 0; i < kSegment; ++i) {
        total = combine(total, i <= t % kSegment ? partial_[t - t % kSegment + i] : 0);
      }
      ends[t] = total;
      if (t % kSegment == kSegment - 1) segment_[t / kSegment] = total;
    });
    team([&](int t) {
      int total = 0;
      GD_UNROLL
      for (int i = 0; i < kThreads / kSegment; ++i) {
        total = combine(total, i < t / kSegment ? segment_[i] : 0);
      }
      ends[t] = combine(total, ends[t]);
    });
  }

  alignas(16) int partial_[kThreads];
  alignas(16) int segment_[kThreads / kSegment];
  int row_end_[kThreads];
  int tile_end_[kThreads];
};

}  // namespace gemm_dispatch
