// What a scheduler tells the rest of the kernel. Plain C++, so that the host tests compile it too.
#pragma once

#include "common/gemm.h"

namespace gemm_dispatch {

struct alignas(16) Tile {
  int group;  // whose weights and bias
  int batch;  // which matrix of x and out: 0 if the groups are ragged, else the group
  int first_row, rows;
  int first_col;          // may be past the last, for a block that only keeps its cluster company
  int first_step, steps;  // along K
  bool is_tail;           // rows that no group owns, which become zeros

  GD_HOST_DEVICE bool is_end() const { return rows == 0; }
};

// How the blocks of a cluster work together. At most one of the two exceeds 1.
struct Cluster {
  int multicast;  // neighbouring columns of the same rows, so each block loads a share of x for all
  int k_split;    // the same tile, a slice of K each

  GD_HOST_DEVICE int size() const { return multicast * k_split; }
};

constexpr Cluster kAlone{1, 1};

}  // namespace gemm_dispatch
