// A block's 8 warps cover a tile of strips, each strip shared by `k_split` warps that take turns
// along K. With a split of 4:
//
//              k ->
//   strip 0    | w0 | w1 | w2 | w3 | w0 | w1 | ...
//   strip 1    | w4 | w5 | w6 | w7 | w4 | w5 | ...
#include "common/launch.cuh"
#include "common/shuffle_scan.cuh"
#include "gemv/gemv.h"
#include "gemv/results.cuh"
#include "gemv/strip_for.cuh"

namespace gemm_dispatch::gemv {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

struct Params {
  GemmShape shape;
  GemmOperands operands;
  Groups groups;
  int k_split, tile_cols;
  Divisor col_tiles;
};

template <class Strip>
__global__ void __launch_bounds__(kThreads, Strip::kResidentWarps / kWarps)
    gemv_kernel(const __grid_constant__ Params params) {
  using Sum = typename Strip::Sum;
  constexpr int kRows = Strip::kRows;
  __shared__ RowTiles<kRows> row_tiles;
  __shared__ ShuffleScan<> scan;
  __shared__ Sum partial[kWarps][kRows][Strip::kCols];

  const GemmShape& shape = params.shape;
  const Groups& groups = params.groups;
  const int warp = threadIdx.x / 32;
  const int strip_col = warp / params.k_split * Strip::kCols, turn = warp % params.k_split;
  const int stride = params.k_split * Strip::kStep;

  await_previous_kernel();
  row_tiles.build(groups, scan);

  for (int tile = blockIdx.x; tile / params.col_tiles < row_tiles.size(groups); tile += gridDim.x) {
    // Find the tile.
    const int row_tile = tile / params.col_tiles;
    const int first_col = (tile - row_tile * params.col_tiles) * params.tile_cols;
    const Group group = row_tiles.find(groups, row_tile);
    const int skipped = (row_tile - group.first_tile) * kRows;
    const int first_row = group.first_row + skipped, rows = lesser(group.rows - skipped, kRows);

    // Stream this warp's share of the weights.
    auto strip = strip_at<Strip>(shape, params.operands, {group.index, first_row, rows},
                                 first_col + strip_col);
    const int depth = group.index == shape.groups ? 0 : shape.k;
    GD_KEEP_LOOP
    for (int k = turn * Strip::kStep; k < depth; k += stride) {
      take_step(strip, k, k + stride);
    }
    strip.finish();

    // Add the warps' sums in a fixed order.
    __syncthreads();
    strip.write(partial[warp]);
    __syncthreads();
    const int cols = lesser(params.tile_cols, shape.n - first_col);
    GD_KEEP_LOOP
    for (int row = warp; row < rows; row += kWarps) {
      GD_KEEP_LOOP
      for (int c = threadIdx.x % 32; c < cols; c += 32) {
        Sum total = 0;
        for (int i = 0; i < params.k_split; ++i) {
          total += partial[c / Strip::kCols * params.k_split + i][row][c % Strip::kCols];
        }
        Results(shape, params.operands).write({group.index, first_row + row, first_col + c}, total);
      }
    }
  }
}

template <class Strip>
class GemvPlan final : public Plan {
 public:
  GemvPlan(const GemmShape& shape, int k_split)
      : launch_({reinterpret_cast<const void*>(gemv_kernel<Strip>), kThreads}, shape.device),
        params_{shape,
                {},
                {},
                k_split,
                tile_cols(k_split),
                Divisor(ceil_div(shape.n, tile_cols(k_split)))},
        tiles_(Groups::of(shape, nullptr).max_tiles(Strip::kRows) * params_.col_tiles) {}

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    Params params = params_;
    params.operands = operands;
    params.groups = Groups::of(params.shape, operands.counts);
    launch_(launch_.clusters(stream, tiles_), stream, params);
  }

 private:
  static int tile_cols(int k_split) { return kWarps / k_split * Strip::kCols; }

  PersistentLaunch launch_;
  Params params_;
  int64_t tiles_;
};

}  // namespace

void load() { load_kernel(gemv_kernel<PlainStrip<__half>>); }

std::unique_ptr<Plan> plan(const GemmShape& shape, int k_split) {
  if (k_split < 1 || kWarps % k_split != 0) {
    throw std::invalid_argument("gemv cannot split K " + std::to_string(k_split) + " ways");
  }
  return with_strip(shape, [&](auto kind) -> std::unique_ptr<Plan> {
    return std::make_unique<GemvPlan<typename decltype(kind)::Type>>(shape, k_split);
  });
}

}  // namespace gemm_dispatch::gemv
