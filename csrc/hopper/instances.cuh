// Assembles the plain grouped GEMM from its parts, for every tiling.
#pragma once

#include "hopper/operands.cuh"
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
  using Gemm = Kernel<Tiling, Buffers, Scheduler, TmaLoader<Buffers, Tiling>,
                      WgmmaMainloop<Buffers, Tiling>, StoreEpilogue<T, Tiling>>;
  static_assert(sizeof(typename Gemm::Shared) <= 227 * 1024);

 public:
  GroupGemmPlan(const GemmShape& shape, Cluster cluster)
      : shape_(shape),
        cluster_(cluster),
        launch_(reinterpret_cast<const void*>(hopper_gemm_kernel<Gemm>), Gemm::kThreads,
                sizeof(typename Gemm::Shared), cluster.size()),
        clusters_(int(lesser<int64_t>(knob("GD_BLOCKS", launch_.resident_clusters(shape.device) * cluster.size()) / cluster.size(),
                                      Scheduler(shape, {}, cluster).max_size()))) {
    if (cluster.k_split > 1 && !Gemm::kCanSplitK) {
      throw std::invalid_argument("tile " + Tiling::name() + " has no room to split K");
    }
  }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    launch_(clusters_, stream,
            Gemm{{shape_, operands, cluster_}, {shape_, operands}, {shape_, operands, cluster_}, cluster_, static_cast<TileCounter*>(knob("GD_DYN", 0) ? operands.scratch : nullptr), knob("GD_DYN", 0)});
  }

 private:
  GemmShape shape_;
  Cluster cluster_;
  Launch launch_;
  int clusters_;
};

template <DType kType, WeightsStored kStored>
std::unique_ptr<Plan> plan_instance(const GemmShape& shape, const std::string& tile, Cluster cluster) {
  using T = std::conditional_t<kType == DType::kFloat16, cutlass::half_t, cutlass::bfloat16_t>;
  constexpr Major kWeights = kStored == WeightsStored::kNK ? Major::K : Major::MN;

  std::unique_ptr<Plan> plan;
  const auto consider = [&](auto tiling) {
    if (tiling.name() != tile) return;
    plan = std::make_unique<GroupGemmPlan<T, kWeights, decltype(tiling)>>(shape, cluster);
  };
  std::apply([&](auto... tilings) { (consider(tilings), ...); }, Tilings{});
  if (!plan) throw std::invalid_argument("no hopper kernel has tile " + tile);
  return plan;
}

}  // namespace gemm_dispatch::hopper
