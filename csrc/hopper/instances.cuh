// Assembles the plain grouped GEMM from its parts, for every tiling.
#pragma once

#include "hopper/epilogue.cuh"
#include "hopper/instances.h"
#include "hopper/kernel.cuh"
#include "hopper/loader.cuh"
#include "hopper/mainloop.cuh"
#include "hopper/scheduler.h"

namespace gemm_dispatch::hopper {

template <class T, Major kWeights, class Tiling>
class GroupGemmPlan final : public Plan {
  using Buffers = Stages<T, kWeights, Tiling>;
  using Scheduler = GroupScheduler<Tiling>;
  using Loader = TmaLoader<Buffers, Tiling>;
  using Mainloop = WgmmaMainloop<Buffers, Tiling>;
  using Epilogue = StoreEpilogue<T, Tiling>;
  using Gemm = Kernel<Tiling, Buffers, Scheduler, Loader, Mainloop, Epilogue>;
  static_assert(sizeof(typename Gemm::Shared) <= 227 * 1024);

 public:
  GroupGemmPlan(const GemmShape& shape, const Variant& variant)
      : shape_(shape),
        variant_(variant),
        launch_(reinterpret_cast<const void*>(hopper_gemm_kernel<Gemm>), Tiling::kThreads,
                sizeof(typename Gemm::Shared), variant.cluster.size()) {
    if (variant.cluster.k_split > 1 && !Gemm::kCanSplitK) {
      throw std::invalid_argument("this tile leaves no room to split K");
    }
    const int resident = launch_.resident_clusters(shape.device);
    const int64_t tiles = Scheduler(shape, {}, variant.cluster, resident).max_size();
    clusters_ = int(lesser<int64_t>(tiles, resident));
  }

  size_t scratch_bytes() const override { return variant_.on_demand ? sizeof(TileCounter) : 0; }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    const Cluster cluster = variant_.cluster;
    const Scheduler scheduler(shape_, operands, cluster, clusters_);
    const Loader loader(shape_, operands, cluster, scheduler.early_tiles());
    const Epilogue epilogue(shape_, operands);
    auto* counter = static_cast<TileCounter*>(variant_.on_demand ? operands.scratch : nullptr);
    launch_(clusters_, stream, Gemm{loader, epilogue, scheduler, cluster, counter});
  }

 private:
  GemmShape shape_;
  Variant variant_;
  Launch launch_;
  int clusters_;
};

template <DType kType, WeightsStored kStored>
std::unique_ptr<Plan> plan_instance(const GemmShape& shape, const Variant& variant) {
  using T = std::conditional_t<kType == DType::kFloat16, cutlass::half_t, cutlass::bfloat16_t>;
  constexpr Major kWeights = kStored == WeightsStored::kNK ? Major::K : Major::MN;

  std::unique_ptr<Plan> plan;
  const auto consider = [&](auto tiling) {
    if (tiling.kRows != variant.rows || tiling.kCols != variant.cols) return;
    plan = std::make_unique<GroupGemmPlan<T, kWeights, decltype(tiling)>>(shape, variant);
  };
  std::apply([&](auto... tilings) { (consider(tilings), ...); }, Tilings{});
  if (!plan) throw std::invalid_argument("no hopper kernel has a tile of this size");
  return plan;
}

}  // namespace gemm_dispatch::hopper
