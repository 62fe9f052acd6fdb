// A tile's rows of x, gathered if the call says so. Like the weights and the scales, they have a
// Stage, `seek` a tile, `load` each step of it, and are then `read`.
#pragma once

#include "common/mma_sync.cuh"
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
    // kPlanes differs between cards, and the host sizes a launch for all of them.
    Panel planes[std::is_same_v<X, E4m3> ? 2 : 1];
  };

  __device__ __forceinline__ void seek(const Call& call, const Tile& tile, Seat<Tiling> seat) {
    const unsigned lane = seat.thread % 32;
    place_ = Panel::offset(seat.first_row() + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    own_ = {seat.thread}, rows_left_ = tile.rows - own_.first_line();
    start_ = opaque(static_cast<const X*>(call.operands.x) + call.shape.x.at(tile.group, 0, 0));
    GD_UNROLL
    for (int pass = 0; pass < Own::kPasses; ++pass)
      rows_[pass] = call.x_row(tile, own_.first_line() + pass * Own::kStride);
  }

  template <class Copy>
  __device__ __forceinline__ void load(const Call& call, Stage& stage, int step, Copy copy) const {
    const unsigned k = step * Tiling::kDepth + own_.chunk() * (kChunk / sizeof(X));
    const int bytes = bytes_within<sizeof(X)>(call.shape.k - k);
    const int rows_left = copy.is_due ? opaque(rows_left_) : 0;
    const auto* from = opaque(reinterpret_cast<const uint8_t*>(start_ + k));
    const uint32_t stride = opaque(uint32_t(call.shape.x.row * sizeof(X)));  // it is under 4 GB
    GD_UNROLL
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      copy(own_.in(stage.planes[0], pass),
           {from + uint64_t(rows_[pass]) * stride, bytes, pass * Own::kStride < rows_left});
    }
  }

  __device__ __forceinline__ void settle(Stage& stage, int rows) const {
    if constexpr (kPlanes == 2) {
      GD_UNROLL
      for (int pass = 0; pass < Own::kPasses; ++pass) {
        if (pass * Own::kStride >= rows) break;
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
  Own own_;
  int place_, rows_left_;
  const X* start_;
  uint32_t rows_[Own::kPasses];  // half the registers that addresses would take
};

}  // namespace gemm_dispatch::mma
