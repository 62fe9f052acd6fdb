// The pre-norm GEMM on TMA, which keeps more bytes in flight than a block's threads can.
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "common/warp.cuh"
#include "hopper/hopper.h"
#include "hopper/ring.cuh"
#include "hopper/tensor_map.h"
#include "prenorm/kernel.cuh"

namespace gemm_dispatch::hopper {
namespace {

// Whatever lies outside an array arrives as zeros. Asking for a box holds a warp up, so one does
// nothing else, and the others never wait for each other.
template <class Tiling>
class BoxLoader {
  using Stage = typename Tiling::Stage;
  static constexpr int kASlices = decltype(Stage::a)::kSlices;
  static constexpr int kBSlices = decltype(Stage::b)::kSlices;

 public:
  static constexpr int kThreads = prenorm::kSummingThreads + 32;
  using Storage = RingBarriers<Tiling::kStages>;

  BoxLoader(const GemmShape& shape, const GemmOperands& operands, int tile_rows)
      : a_(tensor_map(
            operands.x, 2,
            {{shape.k, 1, Tiling::kDepth / kASlices}, {shape.rows, shape.x.row, tile_rows}})),
        b_(tensor_map(
            operands.w, 4,
            {{shape.k, 1, Tiling::kDepth / kBSlices}, {shape.n, shape.w.row, Tiling::kCols}})),
        stage_bytes_((2 * tile_rows + 4 * Tiling::kCols) * Tiling::kDepth) {}

  __device__ __forceinline__ void init(Storage& storage) const {
    if (threadIdx.x == 0) {
      cute::prefetch_tma_descriptor(&a_);
      cute::prefetch_tma_descriptor(&b_);
      storage.init(1, prenorm::kWarps * kFreeingLanes);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
  }

  template <class Add>
  __device__ __forceinline__ void stream(Storage& storage, Stage* stages, prenorm::Work work,
                                         Add add) const {
    const int steps = ceil_div(work.ks.size(), Tiling::kDepth);
    RingCursor cursor(storage);
    if (warp_index() < prenorm::kWarps) {
      GD_KEEP_LOOP
      for (int step = 0; step < steps; ++step, cursor.advance()) {
        cursor.await_filled();
        add(stages[cursor.slot()], step);
        __syncwarp();
        if (threadIdx.x % 32 < kFreeingLanes) cursor.emptied().arrive();
      }
    } else if (cute::elect_one_sync()) {
      GD_KEEP_LOOP
      for (int step = 0; step < steps; ++step, cursor.advance()) {
        cursor.await_emptied();
        cursor.filled().arrive_and_expect_tx(stage_bytes_);
        const int k = work.ks.first + step * Tiling::kDepth;
        request(stages[cursor.slot()].a, a_, work.rows.first, k, cursor.filled());
        request(stages[cursor.slot()].b, b_, work.cols.first, k, cursor.filled());
      }
    }
    __syncwarp();
  }

 private:
  template <class Panel>
  __device__ __forceinline__ static void request(Panel& panel, const CUtensorMap& map, int row,
                                                 int k,
                                                 cutlass::arch::ClusterTransactionBarrier& filled) {
    GD_UNROLL
    for (int slice = 0; slice < Panel::kSlices; ++slice) {
      cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&filled), kEvictNormal,
                                   panel.slices[slice],
                                   k + slice * (Tiling::kDepth / Panel::kSlices), row);
    }
  }

  CUtensorMap a_, b_;
  int stage_bytes_;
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
