// RowTiles gives every row, the tail's included, to exactly one tile.
#include "common/row_tiles.h"

#include "routings.h"

namespace gemm_dispatch::testing {
namespace {

template <int kTileRows>
class Table {
 public:
  explicit Table(const Routing& routing, bool zeroes_tail = true) : memory_(routing.memory()) {
    GemmShape shape = routing.shape();
    shape.zeroes_tail = zeroes_tail;
    groups_ = Groups::of(shape, memory_.data());
    std::memset(&tiles_, 0x7f, sizeof tiles_);  // shared memory starts out as garbage
    tiles_.build(groups_, HostScan{});
  }

  int size() const { return tiles_.size(groups_); }
  int64_t max_size() const { return groups_.max_tiles(kTileRows); }
  Group find(int tile) const { return tiles_.find(groups_, tile); }

 private:
  std::vector<int32_t> memory_;
  Groups groups_;
  RowTiles<kTileRows> tiles_;
};

template <int kTileRows>
void check_every_tile(const Routing& routing) {
  const Table<kTileRows> table(routing);
  EXPECT(routing, table.size() <= table.max_size());

  const std::vector<Span> spans = routing.spans();
  std::vector<std::vector<Span>> pieces(spans.size());
  for (int tile = 0; tile < table.size(); ++tile) {
    const Group group = table.find(tile);
    EXPECT(routing, 0 <= group.index && group.index < int(spans.size()));
    const int first = group.first_row + (tile - group.first_tile) * kTileRows;
    pieces[group.index].push_back({first, lesser(first + kTileRows, group.first_row + group.rows)});
  }
  for (size_t g = 0; g < spans.size(); ++g) EXPECT(routing, covers_once(pieces[g], spans[g]));
}

template <int kTileRows>
void check_the_ends_of_each_group(const Routing& routing) {
  const Table<kTileRows> table(routing);
  int64_t first_tile = 0;
  int index = 0;
  for (const Span span : routing.spans()) {
    const int64_t rows = span.end - span.first, tiles = (rows + kTileRows - 1) / kTileRows;
    for (const int64_t tile : {int64_t(0), tiles / 2, tiles - 1}) {
      if (tiles == 0) break;
      const Group group = table.find(int(first_tile + tile));
      EXPECT(routing, group.index == index && group.first_tile == first_tile);
      EXPECT(routing, group.first_row == span.first && group.rows == rows);
    }
    first_tile += tiles;
    ++index;
  }
  EXPECT(routing, table.size() == first_tile && table.size() <= table.max_size());
}

template <int kTileRows>
void check_that_an_unread_tail_has_no_tiles() {
  const Routing few{"mostly the tail", Grouping::kCounts, 100 * kTileRows, {1, 0, kTileRows + 1}};
  const Table<kTileRows> table(few, false);
  EXPECT(few, table.size() == 3 && table.find(2).index == 2);
}

// Grids are sized by max_tiles, so it must hold for the worst routing without being wasteful.
template <int kTileRows>
void check_that_the_bound_is_reached() {
  const Routing worst{"a row past each tile", Grouping::kCounts, 3 * kTileRows + 4, {1, 1, 1}};
  const Table<kTileRows> table(worst);
  EXPECT(worst, table.size() == table.max_size());
}

template <int kTileRows>
void check_all() {
  for (const Routing& routing : small_routings()) check_every_tile<kTileRows>(routing);
  for (const Routing& routing : huge_routings()) check_the_ends_of_each_group<kTileRows>(routing);
  check_that_an_unread_tail_has_no_tiles<kTileRows>();
  check_that_the_bound_is_reached<kTileRows>();
}

}  // namespace
}  // namespace gemm_dispatch::testing

int main() {
  gemm_dispatch::testing::check_all<8>();
  gemm_dispatch::testing::check_all<48>();
  gemm_dispatch::testing::check_all<256>();
}
