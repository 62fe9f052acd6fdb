// The pre-norm GEMM on TMA, which keeps more bytes in flight than a block's threads can.
#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "hopper/hopper.h"
#include "hopper/tensor_map.h"
#include "prenorm/kernel.cuh"

namespace gemm_dispatch::hopper {
namespace {

using prenorm::Range;

// Whatever lies outside an array arrives as zeros.
template <class Tiling>
class BoxLoader {
 public:
  struct Storage {
    cutlass::arch::ClusterTransactionBarrier filled[Tiling::kStages];
  };

  BoxLoader(const GemmShape& shape, const GemmOperands& operands, int tile_rows)
      : a_(tensor_map(operands.x, 2,
                      {{shape.k, 1, Tiling::kDepth}, {shape.rows, shape.x.row, tile_rows}},
                      Box::kPacked)),
        b_(tensor_map(operands.w, 4,
                      {{shape.k, 1, Tiling::kDepth}, {shape.n, shape.w.row, Tiling::kCols}},
                      Box::kPacked)),
        bytes_((2 * tile_rows + 4 * Tiling::kCols) * Tiling::kDepth) {}

  __device__ __forceinline__ void init(Storage& storage) const {
    if (threadIdx.x > 0) return;
    cute::prefetch_tma_descriptor(&a_);
    cute::prefetch_tma_descriptor(&b_);
    for (auto& barrier : storage.filled) barrier.init(1);
    cutlass::arch::fence_barrier_init();
  }

  __device__ __forceinline__ void request(Storage& storage, int step, typename Tiling::Stage& stage,
                                          Range rows, Range cols, Range ks) const {
    if (threadIdx.x > 0) return;
    auto& barrier = storage.filled[step % Tiling::kStages];
    auto* filled = reinterpret_cast<uint64_t*>(&barrier);
    barrier.arrive_and_expect_tx(bytes_);
    cute::SM90_TMA_LOAD_2D::copy(&a_, filled, kEvictNormal, stage.a, ks.first, rows.first);
    cute::SM90_TMA_LOAD_2D::copy(&b_, filled, kEvictNormal, stage.b, ks.first, cols.first);
  }

  __device__ __forceinline__ void commit() const { __syncwarp(); }

  __device__ __forceinline__ void await(Storage& storage, int step) const {
    if (step >= 0) storage.filled[step % Tiling::kStages].wait(step / Tiling::kStages % 2);
  }

 private:
  CUtensorMap a_, b_;
  int bytes_;
};

// With a stage fewer, two blocks could land on one multiprocessor while another stands empty.
template <int kCols>
using PlanFor = prenorm::PrenormPlan<prenorm::Tiling<64, kCols, 128, 5>, BoxLoader>;

}  // namespace

std::unique_ptr<Plan> plan_prenorm(const GemmShape& shape, int64_t squares_part,
                                   int64_t squares_row, int tile_rows, int ways) {
  const Strides squares{squares_part, squares_row, 0};
  if (shape.n <= 24) return std::make_unique<PlanFor<24>>(shape, squares, tile_rows, ways);
  return std::make_unique<PlanFor<32>>(shape, squares, tile_rows, ways);
}

}  // namespace gemm_dispatch::hopper
