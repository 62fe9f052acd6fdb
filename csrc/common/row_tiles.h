// Cuts every group's rows into tiles and finds the n-th one, from counts that only the device has.
#pragma once

#include "common/gemm.h"

namespace gemm_dispatch {

// The groups' boundaries. Counts cannot be trusted: a negative one is 0, an offset never moves
// backwards, and no group ends past the last row. One extra group, the tail, takes the rows that
// are left over, so that whoever writes the output zeroes them on the way, unless nobody reads
// them. Masked groups all start at row 0, and have no tail.
struct Groups {
  const int32_t* words;  // an int64 is two, the low one first
  int64_t stride;        // in words
  int size, rows;
  bool is_uniform, is_int64, has_tail;
  unsigned summed;  // all ones for counts, zero for offsets
  int packed;       // all ones if groups follow one another, zero if a stride tells them apart

  GD_HOST_DEVICE static Groups of(const GemmShape& shape, const void* counts) {
    return {static_cast<const int32_t*>(counts),
            shape.counts_stride * (shape.counts_are_int64 ? 2 : 1),
            shape.groups,
            shape.rows,
            shape.grouping == Grouping::kUniform,
            shape.counts_are_int64,
            shape.is_ragged() && shape.zeroes_tail,
            shape.grouping == Grouping::kOffsets ? 0u : ~0u,
            shape.is_ragged() ? ~0 : 0};
  }

  // These three lie on the path to a kernel's first load, and are written to need no branch.

  // A group's count or offset, held to [0, rows]; 0 past the last.
  GD_HOST_DEVICE int entry(int group) const {
    const int32_t* at = words + group * stride;
    const int32_t low = group < size ? at[0] : 0;
    const int32_t high = group < size && is_int64 ? at[1] : 0;
    const bool is_negative = (is_int64 ? high : low) < 0;
    return int(lesser<unsigned>(is_negative ? 0 : high > 0 ? -1 : low, rows));
  }

  // Where a group ends, given where it starts: a capped sum for counts, a maximum for offsets.
  // Either is associative and commutative, with 0 as its identity.
  GD_HOST_DEVICE int advance(int start, int entry) const {
    return greater(entry, int(lesser<unsigned>(start + (entry & summed), rows))) & packed;
  }

  GD_HOST_DEVICE int rows_of(int start, int entry) const {
    return (advance(start, entry) - start) | (entry & ~packed);
  }

  // No routing makes more tiles than this.
  GD_HOST_DEVICE int64_t max_tiles(int tile_rows) const {
    if (!packed) return int64_t(size) * ceil_div(rows, tile_rows);
    const int64_t occupied = lesser<int64_t>(int64_t(size) + 1, rows);
    return occupied + (rows - occupied) / tile_rows;
  }
};

struct Group {
  int index;      // Groups::size for the tail
  int first_row;  // 0 for groups that a stride tells apart
  int rows;
  int first_tile;
};

constexpr int kRowTileChunks = 256;

// A table of running totals that lives in shared memory. Each of its entries covers one chunk of
// consecutive groups, so its size does not depend on how many there are.
template <int kTileRows>
class RowTiles {
 public:
  // `scan(totals, value, combine)` sets totals[c] to value(0), ..., value(c) combined, for every
  // chunk c, and returns when all threads can read them all.
  template <class Scan>
  GD_HOST_DEVICE void build(const Groups& groups, Scan&& scan) {
    build(groups, scan, [](int) {});
  }

  // Also calls `sighted(group)` as soon as an entry shows that its group has rows, unless it lies.
  template <class Scan, class Sighted>
  GD_HOST_DEVICE void build(const Groups& groups, Scan&& scan, Sighted sighted) {
    if (groups.is_uniform) return;
    const auto advance = [&](int start, int entry) { return groups.advance(start, entry); };
    const auto rows_in = [&](int chunk) {
      int end = 0;
      for_each_entry(groups, chunk, [&](int group, int entry) {
        if (entry > 0 && (groups.summed || group == 0 || entry > groups.entry(group - 1)))
          sighted(group);
        end = advance(end, entry);
      });
      return end;
    };
    scan(row_end_, rows_in, advance);

    // Clamping makes a group's size depend on where it starts, hence a second pass.
    const auto tiles_in = [&](int chunk) {
      int start = before(row_end_, chunk), tiles = 0;
      for_each_entry(groups, chunk, [&](int, int entry) {
        tiles += tiles_of(groups.rows_of(start, entry));
        start = advance(start, entry);
      });
      return tiles;
    };
    scan(tile_end_, tiles_in, [](int a, int b) { return a + b; });
  }

  GD_HOST_DEVICE int size(const Groups& groups) const {
    if (groups.is_uniform) return groups.size * tiles_of(groups.rows);
    const Group last = tail(groups);
    return last.first_tile + tiles_of(last.rows);
  }

  // The group that owns a tile below size().
  GD_HOST_DEVICE Group find(const Groups& groups, int tile) const {
    if (groups.is_uniform) {
      const int tiles = tiles_of(groups.rows);
      return {tile / tiles, 0, groups.rows, tile / tiles * tiles};
    }
    if (tile >= tile_end_[kRowTileChunks - 1]) return tail(groups);

    // A four-way search has half the dependent reads of a binary one.
    int chunk = 0;
    GD_UNROLL
    for (int step = kRowTileChunks / 4; step > 0; step /= 4) {
      const int* ends = tile_end_ + chunk - 1 + step;
      chunk += step * ((ends[0] <= tile) + (ends[step] <= tile) + (ends[2 * step] <= tile));
    }
    Group group{chunk * chunk_size(groups), before(row_end_, chunk), 0, before(tile_end_, chunk)};
    for (;; ++group.index) {
      group.rows = groups.rows_of(group.first_row, groups.entry(group.index));
      if (tile - group.first_tile < tiles_of(group.rows)) return group;
      group.first_row += group.rows & groups.packed;
      group.first_tile += tiles_of(group.rows);
    }
  }

 private:
  GD_HOST_DEVICE static int tiles_of(int rows) {
    return int((unsigned(rows) + unsigned(kTileRows - 1)) / kTileRows);
  }

  GD_HOST_DEVICE static int chunk_size(const Groups& groups) {
    return int((unsigned(groups.size) + kRowTileChunks - 1) / kRowTileChunks);
  }

  GD_HOST_DEVICE static int before(const int* ends, int chunk) {
    return chunk == 0 ? 0 : ends[chunk - 1];
  }

  GD_HOST_DEVICE Group tail(const Groups& groups) const {
    const int first_row = row_end_[kRowTileChunks - 1];
    const int rows = groups.has_tail ? groups.rows - first_row : 0;
    return {groups.size, first_row, rows, tile_end_[kRowTileChunks - 1]};
  }

  // Reads two before using either, so that their cache misses overlap.
  template <class Visit>
  GD_HOST_DEVICE static void for_each_entry(const Groups& groups, int chunk, Visit visit) {
    const int count = chunk_size(groups), first = chunk * count;
    GD_KEEP_LOOP
    for (int i = 0; i < count; i += 2) {
      const int even = groups.entry(first + i);
      const int odd = groups.entry(i + 1 < count ? first + i + 1 : groups.size);
      visit(first + i, even);
      visit(first + i + 1, odd);
    }
  }

  int row_end_[kRowTileChunks];
  int tile_end_[kRowTileChunks];
};

}  // namespace gemm_dispatch
