// Fills the stages with TMA. The group is a coordinate of one descriptor, so nothing has to be set
// up per group, and whatever lies outside the arrays arrives as zeros.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "hopper/operands.cuh"
#include "hopper/row_window.h"

namespace gemm_dispatch::hopper {

template <class Stages, class Tiling>
class TmaLoader {
  using T = typename Stages::Element;
  using Window = RowWindow<Tiling::kLoadRows>;

 public:
  static constexpr int kWriters = 1;  // threads that run load()

  TmaLoader(const GemmShape& shape, const GemmOperands& operands, Cluster cluster,
            int64_t early_tiles)
      : weights_(static_cast<const T*>(operands.w)),
        group_stride_(shape.w.group),
        n_(shape.n),
        packed_depth_((kStoredNK ? shape.w.row == shape.k : shape.w.col == shape.n) ? shape.k : 0),
        prefetch_bytes_(int(kPrefetchBytes / greater<int64_t>(early_tiles, kFewestSharers)) / 128 *
                        128),
        multicast_(cluster.multicast) {
    const Dimension k{shape.k, shape.w.col, kSlab}, n{shape.n, shape.w.row, Tiling::kSlabCols};
    w_ = tensor_map(operands.w,
                    {kStoredNK ? k : n, kStoredNK ? n : k, {shape.groups, shape.w.group, 1}});
    x_ = Window::map(operands.x, shape.x, shape.batches(), shape.rows, shape.k, kSlab);
  }

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&w_);
    cute::prefetch_tma_descriptor(&x_);
  }

  // Has L2 fetch the start of a tile's share of its group's weights, if they lie in one piece.
  __device__ __forceinline__ void prefetch(int group, int first_col) const {
    const int64_t cols = lesser(n_ - first_col, Tiling::kCols);
    const int bytes = int(lesser<int64_t>(cols * packed_depth_ * sizeof(T), prefetch_bytes_));
    const T* from = weights_ + group * group_stride_ + int64_t(first_col) * packed_depth_;
    if (bytes > 0) cute::SM90_BULK_COPY_G2S::PREFETCH::copy(from, bytes);
  }

  // Requests one step of K, and has `barrier` expect it.
  __device__ __forceinline__ void load(const Tile& tile, int step, int rank,
                                       typename Stages::Stage& stage,
                                       cutlass::arch::ClusterTransactionBarrier& barrier) const {
    const int x_copies = ceil_div(tile.rows, Tiling::kLoadRows);
    const int bytes = (Tiling::kCols + x_copies * Tiling::kLoadRows) * Tiling::kDepth * sizeof(T);
    barrier.arrive_and_expect_tx(bytes);
    auto* filled = reinterpret_cast<uint64_t*>(&barrier);

    GD_UNROLL
    for (int box = 0; box < Stages::kWeightSlabs * Stages::kSlices; ++box) {
      const int slab = box / Stages::kSlices, slice = box % Stages::kSlices;
      const int n = tile.first_col + slab * kSlab, k = step * Tiling::kDepth + slice * kSlab;
      cute::SM90_TMA_LOAD_3D::copy(&w_, filled, kPolicy, stage.w[slab][slice], kStoredNK ? k : n,
                                   kStoredNK ? n : k, tile.group);
    }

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
          cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&x_, filled, (1 << multicast_) - 1, kPolicy, to, k,
                                                 window.start, window.end, tile.batch);
        } else {
          cute::SM90_TMA_LOAD_4D::copy(&x_, filled, kPolicy, to, k, window.start, window.end,
                                       tile.batch);
        }
      }
    }
  }

 private:
  // Not evict-first, even for weights read once: L2 would drop what it fetched ahead of a step.
  static constexpr auto kPolicy = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  // What memory delivers while the first tiles are being found.
  static constexpr int kPrefetchBytes = 5'000'000, kFewestSharers = 64;
  static constexpr bool kStoredNK = Stages::kWeightsMajor == Major::K;

  CUtensorMap w_, x_;
  const T* weights_;
  int64_t group_stride_;
  int n_, packed_depth_, prefetch_bytes_, multicast_;
};

}  // namespace gemm_dispatch::hopper
