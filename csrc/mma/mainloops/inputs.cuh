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
  __device__ __forceinline__ void load(const Call&, Stage&, int, bool) const {}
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

  // Before a tile's first step is loaded, when the last tile may still have steps to multiply.
  template <class Seat>
  __device__ __forceinline__ void seek(const Call& call, const Tile& tile, Seat seat) {
    x_.seek(call, tile, seat), w_.seek(call, tile, seat);
    scales_.seek(call, tile, seat), zeros_.seek(call, tile, seat);
  }

  // Before its first step is multiplied.
  __device__ __forceinline__ void begin(const Call&, const Tile&) {}

  __device__ __forceinline__ void load(const Call& call, Stage& stage, int step) const {
    with_copier(call.w_alignment, [&](auto copy) { w_.load(call, stage.w, step, copy); });
    with_copier(call.x_alignment, [&](auto copy) { x_.load(call, stage.x, step, copy); });
    scales_.load(call, stage.scales, step, true), zeros_.load(call, stage.zeros, step, true);
  }

  // Half of a step's copies.
  __device__ __forceinline__ void load_interior(const Call& call, Stage& stage, int step,
                                                bool is_due, int half) const {
    if (half == 0) {
      w_.load(call, stage.w, step, Interior<256>{is_due});  // the next step's line comes with it
      scales_.load(call, stage.scales, step, is_due), zeros_.load(call, stage.zeros, step, is_due);
    } else {
      x_.load(call, stage.x, step, Interior<>{is_due});
    }
  }

  // Between a thread's own copies landing and the barrier that shows them to the others, it may
  // convert them, once for the whole block.
  __device__ __forceinline__ void settle(const Call& call, Stage& stage, int rows) const {
    x_.settle(stage.x, rows), scales_.settle(call, stage.scales);
  }

 protected:
  Rows x_;
  Weights w_;
  Scales scales_;
  Zeros zeros_;
};

}  // namespace gemm_dispatch::mma
