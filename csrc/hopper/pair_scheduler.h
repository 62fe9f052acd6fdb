// Numbers the tiles of a decode step, straight from the router's ids. Every choice of every token
// is a tile of one row, so nothing is sorted, and two tokens that share an expert read it twice.
// Plain C++, so that the host tests compile it too.
#pragma once

#include "common/tile.h"
#include "moe/choices.h"

namespace gemm_dispatch::hopper {

// A tile's batch is its token, and its row the token's choice. Choices count slowest, so a grid of
// blocks_per_choice() blocks gives each block all the choices of one token, for the same columns.
template <class Tiling, bool kIsSecond>
class PairScheduler {
 public:
  struct Storage {};

  PairScheduler(const GemmShape& shape, const moe::Choices& choices)
      : choices_(choices),
        col_tiles_(ceil_div(shape.n, Tiling::kCols)),
        per_choice_(choices.shape.tokens * col_tiles_),
        steps_(ceil_div(shape.k, Tiling::kDepth)) {}

  int blocks_per_choice() const { return per_choice_; }
  GD_HOST_DEVICE int size(const Storage& = {}) const { return choices_.shape.top_k * per_choice_; }

  // The second GEMM starts once the first is past its own wait, and the first writes no ids.
  GD_HOST_DEVICE bool is_settled() const { return kIsSecond; }

  // The second tells `wanted(group, first_col)` of a block's tiles, one for each of its first
  // threads.
  template <class Scan, class Wanted>
  GD_HOST_DEVICE void prepare(Storage&, Scan&&, int block, int thread, Wanted wanted) const {
    if (!kIsSecond || thread >= choices_.shape.top_k) return;
    const Tile coming = tile({}, block + thread * per_choice_, 0);
    if (!coming.is_tail) wanted(coming.group, coming.first_col);
  }

  GD_HOST_DEVICE Tile tile(const Storage&, int index, int) const {
    const int choice = index / per_choice_, in_choice = index - choice * per_choice_;
    const int token = in_choice / col_tiles_, col_tile = in_choice - token * col_tiles_;
    const int expert = choices_.expert(token, choice);
    return {expert,    token, choice, 1, col_tile * Tiling::kCols, 0, expert < 0 ? 0 : steps_,
            expert < 0};
  }

 private:
  moe::Choices choices_;
  Divisor col_tiles_, per_choice_;
  int steps_;
};

}  // namespace gemm_dispatch::hopper
