// Fills the stages with TMA alone, for rows of x that lie one after another.
#pragma once

#include "hopper/row_window.h"
#include "hopper/weights.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Tiling, class Columns>
class TmaLoader {
  using Window = RowWindow<Tiling::kLoadRows>;

 public:
  static constexpr int kGatherThreads = 0;

  Weights<Stages, Tiling, Columns> weights;

  TmaLoader(const decltype(weights)& weights, const GemmShape& shape, const void* x, int batches,
            int multicast)
      : weights(weights),
        x_(Window::map(x, shape.x, batches, shape.rows, shape.k, kSlab)),
        multicast_(multicast) {}

  __device__ __forceinline__ void prefetch_descriptors() const {
    weights.prefetch_descriptor();
    cute::prefetch_tma_descriptor(&x_);
  }

  // Requests one step of K, and has `barrier` expect it.
  __device__ __forceinline__ void load(const Tile& tile, int step, int rank,
                                       typename Stages::Stage& stage,
                                       cutlass::arch::ClusterTransactionBarrier& barrier) const {
    constexpr int kCopyBytes =
        Tiling::kLoadRows * Tiling::kDepth * sizeof(typename Stages::Element);
    const int x_copies = ceil_div(tile.rows, Tiling::kLoadRows);
    barrier.arrive_and_expect_tx(weights.kStageBytes + x_copies * kCopyBytes);
    auto* filled = reinterpret_cast<uint64_t*>(&barrier);
    weights.load(tile, step, stage, filled);

    GD_KEEP_LOOP
    for (int copy = multicast_ > 1 ? rank : 0; copy < x_copies; copy += multicast_) {
      // The next group's rows would do as padding, but zeros cost less traffic and less power.
      const int row = copy * Tiling::kLoadRows;
      const Window window(tile.first_row + row, tile.rows - row);
      GD_UNROLL
      for (int slice = 0; slice < Stages::kSlices; ++slice) {
        const int k = step * Tiling::kDepth + slice * kSlab;
        void* to = stage.x[slice] + row * kSlab;
        if (multicast_ > 1) {
          cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&x_, filled, (1 << multicast_) - 1, kCachePolicy,
                                                 to, k, window.start, window.end, window.wrap,
                                                 tile.batch);
        } else {
          cute::SM90_TMA_LOAD_5D::copy(&x_, filled, kCachePolicy, to, k, window.start, window.end,
                                       window.wrap, tile.batch);
        }
      }
    }
  }

 private:
  CUtensorMap x_;
  int multicast_;
};

}  // namespace gemm_dispatch::hopper
