// Brings weights into the stages with TMA. The group is a coordinate of one descriptor, so nothing
// has to be set up per group, and whatever lies outside the array arrives as zeros.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "hopper/operands.cuh"
#include "hopper/tensor_map.h"
#include "quant/formats.h"

namespace gemm_dispatch::hopper {

// Whether a stage holds boxes of gates and of ups in turn, and how wide those are.
template <class Stages, class Columns>
constexpr bool kLiesInHalves =
    Stages::Tiling::kIsWide ? Columns::kActivates
                            : Columns::kRegrouped && Stages::kWeightsMajor == Major::MN;
template <class Tiling>
constexpr int kHalvedBoxCols =
    Tiling::kIsWide ? Tiling::kCols / 2 : lesser(Tiling::kCols / 2, kSlab);

template <class Stages, class Columns>
class Weights {
  using Tiling = typename Stages::Tiling;
  using T = typename Stages::W;
  static constexpr bool kStoredNK = Stages::kWeightsMajor == Major::K;
  static constexpr bool kIsHalved = kLiesInHalves<Stages, Columns>;

 public:
  static constexpr int kStageBytes = Tiling::kCols * Stages::kWeightDepth * sizeof(T);

  // prefetch() will be called for about `early_tiles` tiles.
  Weights(const GemmShape& shape, const void* array, const Columns& columns, int64_t early_tiles)
      : map_(describe(shape, array, columns)),
        array_(static_cast<const T*>(array)),
        group_stride_(shape.w.group),
        policy_(shape.is_trailed() || (kIsShort && shape.streams_weights) ? kEvictFirst
                                                                          : kEvictNormal),
        n_(shape.n),
        packed_depth_(
            (kStoredNK ? shape.w.row == Stages::weight_elements(shape.k) : shape.w.col == shape.n)
                ? Stages::weight_elements(shape.k)
                : 0),
        prefetch_bytes_(128 * int(kPrefetchLines / greater<int64_t>(early_tiles, kFewestSharers))) {
  }

  __device__ __forceinline__ void prefetch_descriptor() const {
    cute::prefetch_tma_descriptor(&map_);
  }

  // Has L2 fetch the start of a tile's share of its group's weights, if they lie in one piece.
  __device__ __forceinline__ void prefetch(int group, int first_col) const {
    const int64_t cols = lesser(n_ - first_col, Tiling::kCols);
    const int bytes = int(lesser<int64_t>(cols * packed_depth_ * sizeof(T), prefetch_bytes_));
    const T* from = array_ + group * group_stride_ + int64_t(first_col) * packed_depth_;
    if (bytes > 0) cute::SM90_BULK_COPY_G2S::PREFETCH::copy(from, bytes);
  }

  __device__ __forceinline__ void load(const Tile& tile, int step, typename Stages::Stage& stage,
                                       uint64_t* filled) const {
    constexpr int kSlices = Stages::kWeightDepth / kBoxDepth;
    GD_UNROLL
    for (int box = 0; box < Tiling::kCols / kBoxCols * kSlices; ++box) {
      const int slab = box / kSlices, slice = box % kSlices;
      const int n = kIsHalved ? tile.first_col / 2 + box / 2 * kBoxCols + box % 2 * (n_ / 2)
                              : tile.first_col + slab * kSlab;
      const int k = step * Stages::kWeightDepth + slice * kBoxDepth;
      T* to = stage.w[0][0] + box * kBoxCols * kBoxDepth;
      if constexpr (Columns::kRegrouped && kStoredNK) {
        cute::SM90_TMA_LOAD_5D::copy(&map_, filled, policy_, to, k, 0, 0, n / 16, tile.group);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(&map_, filled, policy_, to, kStoredNK ? k : n,
                                     kStoredNK ? n : k, tile.group);
      }
    }
  }

 private:
  // 5 MB: what memory delivers while the first tiles are being found.
  static constexpr int kPrefetchLines = 39'000, kFewestSharers = 64;

  // A tall tile's stage has one line of each row, and memory does better if the next comes with it.
  // That line must then outlast a step, so a tall tile's weights are evicted first only where
  // the combine trails, and keeps freeing lines.
  static constexpr bool kIsShort = Tiling::kRows <= 64;
  static constexpr Fetch kFetch = kIsShort ? Fetch::kLine : Fetch::kTwoLines;

  // Slabs of one slice lie back to back, and one copy fills them all.
  static constexpr int kBoxCols = kIsHalved                                 ? kHalvedBoxCols<Tiling>
                                  : kStoredNK && Stages::kWeightSlices == 1 ? Tiling::kCols
                                                                            : Tiling::kSlabCols;
  static constexpr Box kBox = Stages::kSwizzlesWeights ? Box::kSwizzled : Box::kPacked;
  static constexpr int kBoxDepth = kIsHalved ? Stages::kWeightDepth : Stages::kWeightLine;

  static CUtensorMap describe(const GemmShape& shape, const void* array, const Columns& columns) {
    const Dimension k{Stages::weight_elements(shape.k), shape.w.col, kBoxDepth},
        group{shape.groups, shape.w.group, 1};
    if constexpr (Columns::kRegrouped && kStoredNK) {
      const int64_t step = columns.gate_step * shape.w.row;
      const Dimension eight{8, step, 8}, gate_or_up{2, columns.up_offset * shape.w.row, 2};
      const Dimension sixteens{shape.n / 16, 8 * step, kBoxCols / 16};
      return tensor_map(array, sizeof(T), {k, eight, gate_or_up, sixteens, group}, kBox, kFetch);
    } else {
      const Dimension n{shape.n, shape.w.row, kBoxCols};
      return tensor_map(array, sizeof(T), {kStoredNK ? k : n, kStoredNK ? n : k, group}, kBox,
                        kFetch);
    }
  }

  CUtensorMap map_;
  const T* array_;
  int64_t group_stride_;
  uint64_t policy_;
  int n_, packed_depth_, prefetch_bytes_;
};

}  // namespace gemm_dispatch::hopper
