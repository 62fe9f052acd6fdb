// How a storer tells the trailing combine that it is done with a panel: see panels.h.
#pragma once

#include "hopper/panels.h"

namespace gemm_dispatch::hopper {

// Of a scheduler without panels.
template <class Scheduler>
struct Progress {
  __device__ __forceinline__ Progress(const Scheduler&, unsigned*, int, int) {}
  __device__ __forceinline__ void reach(const Tile&) {}
};

template <class Tiling>
class Progress<PanelScheduler<Tiling>> {
 public:
  // `words` is null if nothing trails. The first storer of all makes their shares add up.
  __device__ __forceinline__ Progress(const PanelScheduler<Tiling>& scheduler, unsigned* words,
                                      int storer, int storers)
      : words_(words),
        share_(blockIdx.x + storer > 0 ? 1 : kPanelIsWritten + 1 - gridDim.x * storers),
        panels_(scheduler.panels()) {}

  // Before each tile, and at the end.
  __device__ __forceinline__ void reach(const Tile& tile) {
    const int panel = tile.is_end() ? panels_ : tile.first_col / kPanelCols;
    if (!words_ || panel == passed_) return;
    // So far it has only waited for its buffers to be read.
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    GD_KEEP_LOOP
    for (; passed_ < panel; ++passed_) {
      asm volatile("red.release.gpu.add.u32 [%0], %1;" ::"l"(words_ + passed_), "r"(share_)
                   : "memory");
    }
  }

 private:
  unsigned* const words_;
  const unsigned share_;
  const int panels_;
  int passed_ = 0;
};

}  // namespace gemm_dispatch::hopper
