// The half of a mainloop that fills its stages.
#pragma once

#include "mma/rows.cuh"
#include "mma/weights.cuh"

namespace gemm_dispatch::mma {

// For a part that a format does not have.
struct Absent {
  struct Stage {};

  template <class Seat>
  __device__ __forceinline__ void seek(const Call&, const Tile&, Seat) {}
  __device__ __forceinline__ void load(const Call&, Stage&, int) const {}
  __device__ __forceinline__ void settle(const Call&, Stage&) const {}
};

template <class Rows, class Weights, class Scales = Absent, class Zeros = Absent>
class Inputs {
 public:
  struct Stage {
    typename Rows::Stage x;
    typename Weights::Stage w;
    typename Scales::Stage scales;
    typename Zeros::Stage zeros;
  };

  template <class Seat>
  __device__ __forceinline__ void seek(const Call& call, const Tile& tile, Seat seat) {
    x_.seek(call, tile, seat), w_.seek(call, tile, seat);
    scales_.seek(call, tile, seat), zeros_.seek(call, tile, seat);
  }

  __device__ __forceinline__ void load(const Call& call, Stage& stage, int step) const {
    with_copier(call.w_alignment, [&](auto copy) { w_.load(call, stage.w, step, copy); });
    with_copier(call.x_alignment, [&](auto copy) { x_.load(call, stage.x, step, copy); });
    scales_.load(call, stage.scales, step), zeros_.load(call, stage.zeros, step);
  }

  // Between a thread's own copies landing and the barrier that shows them to the others, it may
  // convert them, once for the whole block.
  __device__ __forceinline__ void settle(const Call& call, Stage& stage) const {
    x_.settle(stage.x), scales_.settle(call, stage.scales);
  }

 protected:
  Rows x_;
  Weights w_;
  Scales scales_;
  Zeros zeros_;
};

}  // namespace gemm_dispatch::mma
