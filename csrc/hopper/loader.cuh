// Fills the stages with TMA alone, for rows of x that lie one after another.
#pragma once

#include "hopper/weights.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Columns, class WeightsLoader = Weights<Stages, Columns>>
class TmaLoader {
  using Tiling = typename Stages::Tiling;
  using X = typename Stages::X;

 public:
  static constexpr int kGatherThreads = 0;

  WeightsLoader weights;

  TmaLoader(const WeightsLoader& weights, const GemmShape& shape, const void* x, int batches,
            int multicast)
      : weights(weights),
        x_(tensor_map(x, sizeof(X),
                      {{shape.k, 1, Stages::kLine},
                       {shape.rows, shape.x.row, Tiling::kLoadRows},
                       {batches, shape.x.group, 1}})),
        multicast_(multicast) {}

  __device__ __forceinline__ void prefetch_descriptors() const {
    weights.prefetch_descriptor();
    cute::prefetch_tma_descriptor(&x_);
  }

  // Requests one step of K, and has `barrier` expect it.
  __device__ __forceinline__ void load(const Tile& tile, int step, int rank,
                                       typename Stages::Stage& stage,
                                       cutlass::arch::ClusterTransactionBarrier& barrier) const {
    constexpr int kCopyBytes = Tiling::kLoadRows * Tiling::kDepth * sizeof(X);
    // The last copy may run into the next group's rows. Their sums are never stored.
    const int x_copies = ceil_div(tile.rows, Tiling::kLoadRows);
    barrier.arrive_and_expect_tx(weights.kStageBytes + x_copies * kCopyBytes);
    auto* filled = reinterpret_cast<uint64_t*>(&barrier);
    weights.load(tile, step, stage, filled);

    GD_KEEP_LOOP
    for (int copy = multicast_ > 1 ? rank : 0; copy < x_copies; copy += multicast_) {
      GD_UNROLL
      for (int slice = 0; slice < Stages::kSlices; ++slice) {
        const int row = copy * Tiling::kLoadRows, k = step * Tiling::kDepth + slice * Stages::kLine;
        void* to = stage.x[slice] + row * Stages::kLine;
        if (multicast_ > 1) {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&x_, filled, (1 << multicast_) - 1, kEvictNormal,
                                                 to, k, tile.first_row + row, tile.batch);
        } else {
          cute::SM90_TMA_LOAD_3D::copy(&x_, filled, kEvictNormal, to, k, tile.first_row + row,
                                       tile.batch);
        }
      }
    }
  }

 private:
  CUtensorMap x_;
  int multicast_;
};

}  // namespace gemm_dispatch::hopper
