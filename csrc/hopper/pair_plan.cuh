// Assembles the kernel for a decode step's two GEMMs.
#pragma once

#include "hopper/grouped_plan.cuh"
#include "hopper/loader.cuh"
#include "hopper/pair_epilogues.cuh"
#include "hopper/pair_scheduler.h"

namespace gemm_dispatch::hopper {

// With plain columns it is the second GEMM, and with an activation's the first.
template <class T, Major kWeights, class Tiling, class Columns>
class PairPlan final : public Plan {
  static constexpr bool kSums = std::is_same_v<Columns, PlainColumns>;
  using Buffers = Stages<T, Format::kPlain, kWeights, Tiling>;
  using Scheduler = PairScheduler<Tiling, kSums>;
  using Loader = TmaLoader<Buffers, Columns>;
  using Epilogue = std::conditional_t<kSums, WeightedSumEpilogue<T, Tiling>,
                                      ActivationEpilogue<T, Tiling, Columns>>;
  using Gemm = Kernel<Buffers, Scheduler, Loader, PlainMainloop<Buffers, Columns>, Epilogue>;

 public:
  PairPlan(const GemmShape& shape, const moe::ChoicesShape& choices, const Columns& columns)
      : shape_(shape),
        choices_(choices),
        columns_(columns),
        launch_(launch_of<Gemm>(kAlone), shape.device) {}

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    const RoutingOperands& routing = operands.routing;
    const moe::Choices choices{choices_, routing.ids, routing.weights, routing.map};
    const Scheduler scheduler(shape_, choices);
    const Loader loader({shape_, operands.w, columns_, scheduler.size()}, shape_, operands.x,
                        choices_.tokens, 1);
    const int blocks =
        kSums ? scheduler.blocks_per_choice() : launch_.clusters(stream, scheduler.size());
    launch_(
        blocks, stream,
        Gemm{
            loader, {}, Epilogue(shape_, operands, columns_, choices), scheduler, kAlone, nullptr});
  }

 private:
  GemmShape shape_;
  moe::ChoicesShape choices_;
  Columns columns_;
  PersistentLaunch launch_;
};

}  // namespace gemm_dispatch::hopper
