// The pre-norm GEMM on TMA, which keeps more bytes in flight than a block's threads can.
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "common/warp.cuh"
#include "hopper/hopper.h"
#include "hopper/tensor_map.h"
#include "prenorm/kernel.cuh"

namespace gemm_dispatch::hopper {
namespace {

using prenorm::Range;

// Whatever lies outside an array arrives as zeros. Asking for a box holds a warp up, and the block
// with it, so each slice of a stage has its own.
template <class Tiling>
class BoxLoader {
  using Stage = typename Tiling::Stage;
  static constexpr int kASlices = decltype(Stage::a)::kSlices;
  static constexpr int kBSlices = decltype(Stage::b)::kSlices;
  static_assert(kASlices + kBSlices <= prenorm::kWarps);

 public:
  struct Storage {
    cutlass::arch::ClusterTransactionBarrier filled[Tiling::kStages];
  };

  BoxLoader(const GemmShape& shape, const GemmOperands& operands, int tile_rows)
      : a_(tensor_map(
            operands.x, 2,
            {{shape.k, 1, Tiling::kDepth / kASlices}, {shape.rows, shape.x.row, tile_rows}},
            Box::kSwizzled, Fetch::kTwoLines)),
        b_(tensor_map(
            operands.w, 4,
            {{shape.k, 1, Tiling::kDepth / kBSlices}, {shape.n, shape.w.row, Tiling::kCols}})),
        tile_rows_(tile_rows) {}

  __device__ __forceinline__ void init(Storage& storage) const {
    if (threadIdx.x > 0) return;
    cute::prefetch_tma_descriptor(&a_);
    cute::prefetch_tma_descriptor(&b_);
    for (auto& barrier : storage.filled) barrier.init(kASlices + kBSlices);
    cutlass::arch::fence_barrier_init();
  }

  __device__ __forceinline__ void request(Storage& storage, int step, Stage& stage, Range rows,
                                          Range cols, Range ks) const {
    auto& barrier = storage.filled[step % Tiling::kStages];
    const auto fill = [&](auto& panel, int slice, const CUtensorMap& map, int first, int lines) {
      barrier.arrive_and_expect_tx(lines * sizeof(panel.slices[0][0]));
      cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&barrier), kEvictNormal,
                                   panel.slices[slice],
                                   ks.first + slice * (Tiling::kDepth / panel.kSlices), first);
    };
    const int warp = warp_index();
    if (!cute::elect_one_sync()) return;
    if (warp < kASlices) {
      fill(stage.a, warp, a_, rows.first, tile_rows_);
    } else if (warp < kASlices + kBSlices) {
      fill(stage.b, warp - kASlices, b_, cols.first, Tiling::kCols);
    }
  }

  __device__ __forceinline__ void commit() const { __syncwarp(); }

  __device__ __forceinline__ void await(Storage& storage, int step) const {
    if (step >= 0) storage.filled[step % Tiling::kStages].wait(step / Tiling::kStages % 2);
  }

 private:
  CUtensorMap a_, b_;
  int tile_rows_;
};

// With a stage fewer, two blocks could land on one multiprocessor while another stands empty.
template <int kCols, class... Arguments>
std::unique_ptr<Plan> plan_cols(bool is_tall, const Arguments&... arguments) {
  using Short = prenorm::PrenormPlan<prenorm::Tiling<64, kCols, 128, 5>, BoxLoader>;
  using Tall = prenorm::PrenormPlan<prenorm::Tiling<128, kCols, 128, 3>, BoxLoader>;
  if (is_tall) return std::make_unique<Tall>(arguments...);
  return std::make_unique<Short>(arguments...);
}

}  // namespace

std::unique_ptr<Plan> plan_prenorm(const GemmShape& shape, int64_t squares_part,
                                   int64_t squares_row, int tile_rows, int ways) {
  const Strides squares{squares_part, squares_row, 0};
  if (shape.n <= 24) return plan_cols<24>(tile_rows > 64, shape, squares, tile_rows, ways);
  return plan_cols<32>(tile_rows > 64, shape, squares, tile_rows, ways);
}

}  // namespace gemm_dispatch::hopper
