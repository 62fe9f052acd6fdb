// Fills the stages from tokens that were never put in their groups' order. TMA cannot gather on
// Hopper, so it brings only the weights, and a warpgroup of its own copies x with cp.async.
#pragma once

#include "common/async_copy.cuh"
#include "hopper/weights.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Columns>
class GatherLoader {
  using Tiling = typename Stages::Tiling;
  using T = typename Stages::X;

 public:
  static constexpr int kGatherThreads = kWarpgroup;

  Weights<Stages, Columns> weights;

  // Row r of the GEMM is row `row_tokens[r]` of x, which spans less than 2^32 vectors.
  GatherLoader(const decltype(weights)& weights, const GemmShape& shape,
               const GemmOperands& operands)
      : weights(weights),
        x_(static_cast<const uint4*>(operands.x)),
        row_tokens_(operands.routing.row_tokens),
        vectors_per_token_(uint32_t(shape.x.row / kVector)),
        k_(shape.k) {}

  __device__ __forceinline__ void prefetch_descriptors() const { weights.prefetch_descriptor(); }

  __device__ __forceinline__ void load(const Tile& tile, int step, int,
                                       typename Stages::Stage& stage,
                                       cutlass::arch::ClusterTransactionBarrier& barrier) const {
    barrier.arrive_and_expect_tx(weights.kStageBytes);
    weights.load(tile, step, stage, reinterpret_cast<uint64_t*>(&barrier));
  }

  // Eight threads take a row's 128-byte line, so a pass of the warpgroup takes 16 rows.
  __device__ __forceinline__ void gather(const Tile& tile, int thread, Stages& stages,
                                         RingCursor<Tiling::kStages>& cursor) const {
    constexpr int kPerLine = kLine / kVector, kPassRows = kGatherThreads / kPerLine;
    constexpr int kPasses = Tiling::kRows / kPassRows;
    const int row = thread / kPerLine, vector = thread % kPerLine, rows_left = tile.rows - row;
    const int swizzled = row * kLine + (vector ^ row % 8) * kVector;

    uint32_t token_starts[kPasses];
    GD_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int at = tile.first_row + lesser(row + pass * kPassRows, tile.rows - 1);
      token_starts[pass] = row_tokens_[at] * vectors_per_token_;
    }

    GD_KEEP_LOOP
    for (int step = tile.first_step, end = step + tile.steps; step < end;
         ++step, cursor.advance()) {
      cursor.await_emptied();
      GD_UNROLL
      for (int slice = 0; slice < Stages::kSlices; ++slice) {
        if (kPasses == 1 && rows_left <= 0) break;  // consumers that widen need every cycle
        const uint32_t k = step * Tiling::kDepth + slice * kLine + vector * kVector;
        const uint32_t along = k < k_ ? k / kVector : 0;
        const uint32_t to =
            cute::cast_smem_ptr_to_uint(stages.at[cursor.slot()].x[slice] + swizzled);
        GD_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          // Past the end of K come zeros: stale bits could be a NaN, which no zero weight cancels.
          copy_async<16>(to + pass * kPassRows * kLine * sizeof(T),
                         x_ + (token_starts[pass] + along), k < k_ ? 16 : 0,
                         pass * kPassRows < rows_left);
        }
      }
      arrive_when_copied(cursor.filled());
    }
  }

 private:
  static constexpr int kLine = Stages::kLine, kVector = sizeof(uint4) / sizeof(T);

  const uint4* x_;
  const int* row_tokens_;
  uint32_t vectors_per_token_, k_;
};

}  // namespace gemm_dispatch::hopper
