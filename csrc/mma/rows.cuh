// A tile's rows of x, gathered if the call says so. Like the weights and the scales, they have a
// Stage, `seek` a tile, `load` each step of it, and are then `read`.
#pragma once

#include "mma/call.cuh"
#include "mma/chunks.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::mma {

// With two planes, FP8 is widened to fp16 once for all the warps. Each word's first pair then takes
// the word's place, and its second pair the same place in the other plane.
template <class Tiling, class X, int kPlanes = 1>
class Rows {
  using Panel = RowsPanel<Tiling>;
  using Own = Share<Panel, Tiling::kThreads>;

 public:
  struct Stage {
    Panel planes[kPlanes];
  };

  __device__ __forceinline__ void seek(const Call& call, const Tile& tile, Seat<Tiling> seat) {
    const unsigned lane = seat.thread % 32;
    place_ = Panel::offset(seat.first_row() + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    own_ = {seat.thread}, rows_left_ = tile.rows - own_.first_line();
    GD_UNROLL
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      const int row = has(pass) ? call.x_row(tile, own_.first_line() + pass * Own::kStride) : 0;
      starts_[pass] = static_cast<const X*>(call.operands.x) + call.shape.x.at(tile.group, row, 0);
    }
  }

  template <class Copy>
  __device__ __forceinline__ void load(const Call& call, Stage& stage, int step, Copy copy) const {
    const unsigned k = step * Tiling::kDepth + own_.chunk() * (kChunk / sizeof(X));
    const int bytes = bytes_within<sizeof(X)>(call.shape.k - k);
    GD_UNROLL
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      copy(own_.in(stage.planes[0], pass),
           {reinterpret_cast<const uint8_t*>(starts_[pass] + k), bytes, has(pass)});
    }
  }

  __device__ __forceinline__ void settle(Stage& stage) const {
    if constexpr (kPlanes == 2) {
      GD_UNROLL
      for (int pass = 0; pass < Own::kPasses; ++pass) {
        if (!has(pass)) break;
        const auto in_plane = [&](int plane) -> uint4& {
          return shared_at<uint4>(own_.in(stage.planes[plane], pass));
        };
        const uint4 words = in_plane(0);
        GD_UNROLL
        for (int j = 0; j < 2; ++j) {
          in_plane(j) = {quant::widen_fp8(words.x, j), quant::widen_fp8(words.y, j),
                         quant::widen_fp8(words.z, j), quant::widen_fp8(words.w, j)};
        }
      }
    }
  }

  __device__ __forceinline__ void read(const Stage& stage, int band, int slice, uint32_t (&x)[4],
                                       int plane = 0) const {
    read_chunks(
        address_in(stage.planes[plane], place_, band * Seat<Tiling>::kBandStride, 2 * slice), x);
  }

 private:
  __device__ __forceinline__ bool has(int pass) const { return pass * Own::kStride < rows_left_; }

  Own own_;
  int place_, rows_left_;
  const X* starts_[Own::kPasses];
};

}  // namespace gemm_dispatch::mma
