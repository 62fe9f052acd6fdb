// Fills the stages with TMA. The group is a coordinate of one descriptor, so nothing has to be set
// up per group, and whatever lies outside the arrays arrives as zeros.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "hopper/operands.cuh"
#include "hopper/tensor_map.h"

namespace gemm_dispatch::hopper {

template <class Stages, class Tiling>
class TmaLoader {
 public:
  static constexpr int kWriters = 1;  // threads that run load()

  TmaLoader(const GemmShape& shape, const GemmOperands& operands, Cluster cluster)
      : multicast_(cluster.multicast), hint_(knob("GD_HINT", 1)) {
    const int batches = shape.grouping == Grouping::kUniform ? shape.groups : 1;
    const Dimension k{shape.k, shape.w.col, kSlab}, n{shape.n, shape.w.row, kSlab};
    w_ = tensor_map(operands.w, {kStoredNK ? k : n, kStoredNK ? n : k, {shape.groups, shape.w.group, 1}}, knob("GD_PROMO", 3));
    x_ = tensor_map(operands.x, {{shape.k, 1, kSlab},
                                 {shape.rows, shape.x.row, Tiling::kLoadRows},
                                 {batches, shape.x.group, 1}}, knob("GD_XPROMO", 3));
  }

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&w_);
    cute::prefetch_tma_descriptor(&x_);
  }

  __device__ __forceinline__ void load(const Tile& tile, int rank, Stages& stages,
                                       RingCursor<Tiling::kStages>& cursor) const {
    // The last copy may run into the next group's rows. Their sums are never stored.
    const int x_copies = ceil_div(tile.rows, Tiling::kLoadRows);
    const int bytes = (Tiling::kCols + x_copies * Tiling::kLoadRows) * Tiling::kDepth *
                      sizeof(typename Stages::Element);
    // Weights that no other tile wants should not push x out of L2.
    const auto w_policy = uint64_t(tile.weights_are_reused || !(hint_ & 1) ? Policy::EVICT_NORMAL : Policy::EVICT_FIRST);
    const auto x_policy = uint64_t(hint_ & 2 ? Policy::EVICT_LAST : Policy::EVICT_NORMAL);

    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step) {
      cursor.await_emptied();
      cursor.filled().arrive_and_expect_tx(bytes);
      auto* filled = reinterpret_cast<uint64_t*>(&cursor.filled());
      auto& stage = stages.at[cursor.slot()];

      GD_UNROLL
      for (int slab = 0; slab < Stages::kWeightSlabs; ++slab) {
        GD_UNROLL
        for (int slice = 0; slice < Stages::kSlices; ++slice) {
          const int n = tile.first_col + slab * kSlab, k = step * Tiling::kDepth + slice * kSlab;
          cute::SM90_TMA_LOAD_3D::copy(&w_, filled, w_policy, stage.w[slab][slice],
                                       kStoredNK ? k : n, kStoredNK ? n : k, tile.group);
        }
      }

#pragma unroll 1
      for (int copy = multicast_ > 1 ? rank : 0; copy < x_copies; copy += multicast_) {
        GD_UNROLL
        for (int slice = 0; slice < Stages::kSlices; ++slice) {
          const int row = copy * Tiling::kLoadRows, k = step * Tiling::kDepth + slice * kSlab;
          void* to = stage.x[slice] + row * kSlab;
          if (multicast_ > 1) {
            cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&x_, filled, (1 << multicast_) - 1, x_policy, to,
                                                   k, tile.first_row + row, tile.batch);
          } else {
            cute::SM90_TMA_LOAD_3D::copy(&x_, filled, x_policy, to, k, tile.first_row + row,
                                         tile.batch);
          }
        }
      }
      cursor.advance();
    }
  }

 private:
  using Policy = cute::TMA::CacheHintSm90;
  static constexpr bool kStoredNK = Stages::kWeightsMajor == Major::K;

  CUtensorMap w_, x_;
  int multicast_, hint_;
};

}  // namespace gemm_dispatch::hopper
