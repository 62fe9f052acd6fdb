// Assembles the kernel for rows in their groups' order, whether they lie so or are gathered.
#pragma once

#include <tuple>

#include "hopper/epilogue.cuh"
#include "hopper/hopper.h"
#include "hopper/kernel.cuh"
#include "hopper/mainloops/halves_mainloop.cuh"
#include "hopper/panels.h"

namespace gemm_dispatch::hopper {

template <DType kType>
using ElementOf =
    std::tuple_element_t<size_t(kType),
                         std::tuple<cutlass::half_t, cutlass::bfloat16_t, float, int32_t>>;

template <class Stages, template <class...> class LoaderOf, class Columns,
          class Mainloop = PlainMainloop<Stages, Columns>,
          class Epilogue = StoreEpilogue<typename Stages::Result, typename Stages::Tiling, Columns>>
class GroupedPlan final : public Plan {
  using Tiling = typename Stages::Tiling;
  using Scheduler =
      std::conditional_t<Columns::kActivates, GroupScheduler<Tiling>, PanelScheduler<Tiling>>;
  using Loader = LoaderOf<Stages, Columns>;
  using Gemm = Kernel<Stages, Scheduler, Loader, Mainloop, Epilogue>;

 public:
  GroupedPlan(const GemmShape& shape, const Variant& variant, const Columns& columns)
      : shape_(shape),
        variant_(variant),
        columns_(columns),
        launch_(launch_of<Gemm>(variant.cluster), shape.device),
        tiles_(Scheduler(shape, {}, variant.cluster, 1).max_size()) {
    const bool can_be_trailed = Epilogue::kHasStorer && !Columns::kActivates &&
                                kPanelCols % (Tiling::kCols * variant.cluster.multicast) == 0;
    if (shape.is_trailed() && !can_be_trailed)
      throw std::invalid_argument("this kernel cannot go by panels");
  }

  size_t scratch_bytes() const override { return variant_.on_demand ? sizeof(TileCounter) : 0; }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    const int fitting = launch_.clusters(stream, tiles_);
    const int clusters = fitting - fitting * shape_.spared_percent / 100;
    const Scheduler scheduler(shape_, operands, variant_.cluster, clusters);
    const Epilogue epilogue(shape_, operands, columns_);
    // A block must meet the panels in order, so their counter cannot start out as garbage.
    TileCounter* counter = shape_.is_trailed() ? operands.progress + ceil_div(shape_.n, kPanelCols)
                                               : static_cast<TileCounter*>(operands.scratch);
    launch_(clusters, stream,
            Gemm{loader(operands, scheduler),
                 {shape_, operands, columns_},
                 epilogue,
                 scheduler,
                 variant_.cluster,
                 variant_.on_demand ? counter : nullptr,
                 operands.progress});
  }

 private:
  Loader loader(const GemmOperands& operands, const Scheduler& scheduler) const {
    const decltype(Loader::weights) weights(shape_, operands.w, columns_, scheduler.early_tiles());
    if constexpr (Loader::kGatherThreads > 0) {
      return {weights, shape_, operands};
    } else {
      return {weights, shape_, operands.x, shape_.batches(), variant_.cluster.multicast};
    }
  }

  GemmShape shape_;
  Variant variant_;
  Columns columns_;
  PersistentLaunch launch_;
  int64_t tiles_;
};

// Calls `make` with the Tiling that `variant` names, among those for these weights and uses.
template <Format kFormat, unsigned kUses, class Make>
std::unique_ptr<Plan> plan_for_tiling(const Variant& variant, Make make) {
  std::unique_ptr<Plan> plan;
  for_each_tiling([&](auto tiling) {
    using Tiling = decltype(tiling);
    if constexpr (takes(Tiling::kMainloop, kFormat) && (Tiling::kUses & kUses) != 0) {
      const bool has_size = Tiling::kRows == variant.rows && Tiling::kCols == variant.cols;
      if (has_size && Tiling::kMainloop == variant.mainloop) plan = make(tiling);
    }
  });
  if (!plan) throw std::invalid_argument("this build has no such hopper tile; rebuild it");
  return plan;
}

}  // namespace gemm_dispatch::hopper
