// A layer's second GEMM can finish its columns a panel at a time, while the combine trails it on
// the multiprocessors that it leaves free, and finds each panel's rows still in L2:
//
//   GEMM     | panel 0 | panel 1 | panel 2 |
//   combine            | panel 0 | panel 1 | panel 2 |
//
// Only the combine waits, and it starts only once every block of the GEMM has. So neither can hang,
// however few blocks are resident. Plain C++, so that the host tests compile it too.
#pragma once

#include "common/group_scheduler.h"

namespace gemm_dispatch::hopper {

constexpr int kPanelCols = 256;  // a multiple of a cluster's

// GemmOperands::progress starts as zeros: a word for each panel, and then a TileCounter. A panel's
// word reaches this when all its rows are written.
constexpr unsigned kPanelIsWritten = 1 << 30;

// Numbers a panel's tiles as if it were the whole GEMM, and the panels one after another. A GEMM
// that nothing trails is one panel, however wide.
template <class Tiling>
class PanelScheduler : public GroupScheduler<Tiling> {
  using OfPanel = GroupScheduler<Tiling>;

 public:
  using typename OfPanel::Storage;

  PanelScheduler(const GemmShape& shape, const GemmOperands& operands, Cluster cluster,
                 int clusters)
      : OfPanel(first_panel(shape), operands, cluster, clusters),
        panels_(ceil_div(shape.n, first_panel(shape).n)) {}

  GD_HOST_DEVICE int panels() const { return panels_; }

  int64_t max_size() const { return OfPanel::max_size() * panels_; }
  GD_HOST_DEVICE int size(const Storage& table) const { return OfPanel::size(table) * panels_; }

  GD_HOST_DEVICE Tile tile(const Storage& table, int index, int rank) const {
    int panel = 0;
    if (panels_ > 1) {
      const unsigned each = OfPanel::size(table);
      panel = index / each, index %= each;
    }
    Tile tile = OfPanel::tile(table, index, rank);
    tile.first_col += panel * kPanelCols;
    return tile;
  }

 private:
  static GemmShape first_panel(GemmShape shape) {
    if (shape.is_trailed()) shape.n = kPanelCols;
    return shape;
  }

  int panels_;
};

}  // namespace gemm_dispatch::hopper
