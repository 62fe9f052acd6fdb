#include "hgemm/hgemm.h"

#include "common/context.h"
#include "common/loading.h"
#include "hgemm/kernel.cuh"

namespace gemm_dispatch::hgemm {
namespace {

template <class T, class Tile, Loading kX, Loading kW>
class TiledPlan final : public Plan {
 public:
  explicit TiledPlan(const GemmShape& shape)
      : shape_(shape),
        tiles_(Groups::of(shape, nullptr).max_tiles(Tile::Rows::kSize) *
               ceil_div(shape.n, Tile::Cols::kSize)),
        on_card_(card_multiprocessors(shape.device)) {
    load_kernel(hgemm_kernel<T, Tile, kX, kW>);
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
              &per_multiprocessor_, hgemm_kernel<T, Tile, kX, kW>, Tile::kThreads, 0),
          "sizing the hgemm grid");
  }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    const int resident = per_multiprocessor_ * multiprocessors_of(stream, on_card_);
    const int blocks = int(lesser<int64_t>(tiles_, resident));
    hgemm_kernel<T, Tile, kX, kW><<<blocks, Tile::kThreads, 0, stream>>>(shape_, operands);
    check(cudaGetLastError(), "launching hgemm");
  }

 private:
  GemmShape shape_;
  int64_t tiles_;
  int on_card_, per_multiprocessor_;
};

template <class Tile, Loading kX, Loading kW>
std::unique_ptr<Plan> plan_loading(const GemmShape& shape) {
  const auto plan_with = [&](auto element) -> std::unique_ptr<Plan> {
    return std::make_unique<TiledPlan<decltype(element), Tile, kX, kW>>(shape);
  };
  if (shape.dtype == DType::kFloat16) return plan_with(__half{});
  if (shape.dtype == DType::kBFloat16) return plan_with(BFloat16{});
  if (shape.dtype == DType::kFloat32) return plan_with(float{});
  if constexpr (kX == Loading::kInt8) return plan_with(int{});
  throw std::invalid_argument("only int8 operands have an int32 result");
}

template <class Tile>
std::unique_ptr<Plan> plan_tiled(const GemmShape& shape) {
  constexpr Loading kPlain = Loading::kPlain, kDecoded = Loading::kDecoded, kInt8 = Loading::kInt8;
  const Format x = shape.x_quantization.format, w = shape.w_quantization.format;
  if (x == Format::kPlain && w == x) return plan_loading<Tile, kPlain, kPlain>(shape);
  if (quant::has_nibbles_for_fp8(w) ? x == Format::kFp8 : quant::is_fp8(x) && w == x) {
    return plan_loading<Tile, kDecoded, kDecoded>(shape);
  }
  if (x == Format::kPlain && quant::is_packed(w) && !quant::has_nibbles_for_fp8(w)) {
    return plan_loading<Tile, kPlain, kDecoded>(shape);
  }
  if (x == Format::kInt8 && w == x) return plan_loading<Tile, kInt8, kInt8>(shape);
  throw std::invalid_argument("hgemm does not multiply this pair of formats");
}

}  // namespace

std::unique_ptr<Plan> plan(const GemmShape& shape, const std::string& tile) {
  if (tile == "16x64") return plan_tiled<ShortTile>(shape);
  if (tile == "128x128") return plan_tiled<SquareTile>(shape);
  throw std::invalid_argument("hgemm has no tile " + tile);
}

}  // namespace gemm_dispatch::hgemm
