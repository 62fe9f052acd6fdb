// For weights stored [K, N] whose rows are aligned to 4 or 8 bytes, where TMA needs 16. It brings
// only x, and a warpgroup of its own copies the weights with cp.async.
#pragma once

#include "common/async_copy.cuh"
#include "hopper/loader.cuh"

namespace gemm_dispatch::hopper {

template <class Stages>
class CopiedWeights {
  using Tiling = typename Stages::Tiling;
  using T = typename Stages::W;
  static_assert(sizeof(T) == 2 && Stages::kWeightSlices == 1);

 public:
  static constexpr int kStageBytes = 0;  // that TMA brings

  template <class Columns>
  CopiedWeights(const GemmShape& shape, const void* array, const Columns&, int64_t)
      : array_(static_cast<const T*>(array)),
        strides_(shape.w),
        n_(shape.n),
        k_(shape.k),
        alignment_(alignment_of(array, shape.w.group, shape.w.col)) {}

  __device__ __forceinline__ void prefetch_descriptor() const {}
  __device__ __forceinline__ void prefetch(int, int) const {}
  __device__ __forceinline__ void load(const Tile&, int, typename Stages::Stage&, uint64_t*) const {
  }

  __device__ __forceinline__ void copy(const Tile& tile, int step, int thread,
                                       typename Stages::Stage& stage) const {
    if (alignment_ >= 8) {
      copy_pieces<8>(tile, step, thread, stage);
    } else {
      copy_pieces<4>(tile, step, thread, stage);
    }
  }

 private:
  // A thread keeps to its columns. Those past N keep stale bits, whose sums are never stored, but
  // past the end of K it writes zeros.
  template <int kBytes>
  __device__ __forceinline__ void copy_pieces(const Tile& tile, int step, unsigned thread,
                                              typename Stages::Stage& stage) const {
    constexpr int kPieceCols = kBytes / sizeof(T), kPerLine = Tiling::kCols / kPieceCols;
    constexpr int kPassLines = kWarpgroup / kPerLine;
    const int col = thread % kPerLine * kPieceCols, top = thread / kPerLine;
    const int bytes = lesser(n_ - tile.first_col - col, kPieceCols) * int(sizeof(T));
    if (bytes <= 0) return;
    const int first_k = step * Tiling::kDepth + top, lines = k_ - first_k;
    const T* from = array_ + strides_.at(tile.group, 0, first_k) + tile.first_col + col;
    const uint32_t slab = cute::cast_smem_ptr_to_uint(stage.w[col / kSlab]);
#pragma unroll 4
    for (int line = 0; line < Tiling::kDepth; line += kPassLines) {
      const int at = (top + line) * kSlab + (col % kSlab ^ (top + line) % 8 * 8);
      copy_async<kBytes>(slab + 2 * at, from, line < lines ? bytes : 0);
      from += kPassLines * strides_.col;
    }
  }

  const T* array_;
  Strides strides_;
  int n_, k_, alignment_;
};

template <class Stages, class Columns>
struct UnalignedLoader : TmaLoader<Stages, Columns, CopiedWeights<Stages>> {
  static constexpr int kGatherThreads = kWarpgroup;

  UnalignedLoader(const CopiedWeights<Stages>& weights, const GemmShape& shape,
                  const GemmOperands& operands)
      : UnalignedLoader::TmaLoader(weights, shape, operands.x, shape.batches(), 1) {}

  __device__ __forceinline__ void gather(const Tile& tile, int thread, Stages& stages,
                                         RingCursor<Stages::Tiling::kStages>& cursor) const {
    GD_KEEP_LOOP
    for (int step = 0; step < tile.steps; ++step, cursor.advance()) {
      cursor.await_emptied();
      this->weights.copy(tile, tile.first_step + step, thread, stages.at[cursor.slot()]);
      arrive_when_copied(cursor.filled());
    }
  }
};

}  // namespace gemm_dispatch::hopper
