#include "hgemm/hgemm.h"

#include "hgemm/kernel.cuh"

namespace gemm_dispatch::hgemm {
namespace {

template <class T, class Tile>
class TiledPlan final : public Plan {
 public:
  explicit TiledPlan(const GemmShape& shape) : shape_(shape) {
    int per_multiprocessor = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, hgemm_kernel<T, Tile>,
                                                        Tile::kThreads, 0),
          "sizing the hgemm grid");
    const int resident =
        per_multiprocessor * device_attribute(cudaDevAttrMultiProcessorCount, shape.device);
    const int64_t tiles = Groups::of(shape, nullptr).max_tiles(Tile::Rows::kSize) *
                          ceil_div(shape.n, Tile::Cols::kSize);
    blocks_ = int(lesser<int64_t>(tiles, resident));
  }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    hgemm_kernel<T, Tile><<<blocks_, Tile::kThreads, 0, stream>>>(shape_, operands);
    check(cudaGetLastError(), "launching hgemm");
  }

 private:
  GemmShape shape_;
  int blocks_;
};

template <class Tile>
std::unique_ptr<Plan> plan_tiled(const GemmShape& shape) {
  if (shape.dtype == DType::kFloat16) return std::make_unique<TiledPlan<__half, Tile>>(shape);
  if (shape.dtype == DType::kFloat32) return std::make_unique<TiledPlan<float, Tile>>(shape);
  return std::make_unique<TiledPlan<__nv_bfloat16, Tile>>(shape);
}

}  // namespace

std::unique_ptr<Plan> plan(const GemmShape& shape, const std::string& tile) {
  if (tile == "16x64") return plan_tiled<ShortTile>(shape);
  if (tile == "128x128") return plan_tiled<SquareTile>(shape);
  throw std::invalid_argument("hgemm has no tile " + tile);
}

}  // namespace gemm_dispatch::hgemm
