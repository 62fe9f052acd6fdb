// A tile's rows of x, gathered if the call says so. Like the weights and the scales, they have a
// Stage, `seek` a tile, `load` each step of it, and are then `read`.
#pragma once

#include "common/mma_sync.cuh"
#include "mma/call.cuh"
#include "mma/chunks.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::mma {

// FP8 is widened to any other Operand once for all the warps. Each word's first pair then takes the
// word's place, and its second pair the same place in the other plane.
template <class Tiling, class X, class Operand = X>
class Rows {
  using Panel = RowsPanel<Tiling>;
  using Own = Share<Panel, Tiling::kThreads>;

 public:
  struct Stage {
    // Operand differs between cards, and the host sizes a launch for all of them.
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
    if constexpr (!std::is_same_v<Operand, X>) {
      GD_UNROLL
      for (int pass = 0; pass < Own::kPasses; ++pass) {
        if (pass * Own::kStride >= rows) break;
        const auto in_plane = [&](int plane) -> uint4& {
          return shared_at<uint4>(own_.in(stage.planes[plane], pass));
        };
        const uint4 words = paired(in_plane(0));
        GD_UNROLL
        for (int j = 0; j < 2; ++j) {
          in_plane(j) = {widened(words.x, j), widened(words.y, j), widened(words.z, j),
                         widened(words.w, j)};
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
  // bf16 meets a quant::Widener's pairs, which in nibbles for FP8 are k and k + 16. So two
  // neighbouring chunks trade bytes: the first gets the even k, and the second the odd.
  __device__ __forceinline__ uint4 paired(uint4 words) const {
    if constexpr (std::is_same_v<Operand, __half>) {
      return words;
    } else {
      const auto zipped = [&](uint32_t own) {
        return __byte_perm(own, __shfl_xor_sync(~0u, own, 1), own_.thread % 2 ? 0x3715 : 0x6240);
      };
      return {zipped(words.x), zipped(words.y), zipped(words.z), zipped(words.w)};
    }
  }

  __device__ __forceinline__ static uint32_t widened(uint32_t word, int j) {
    const uint32_t halves = quant::widen_fp8(word, j);
    if constexpr (std::is_same_v<Operand, __half>) {
      return halves;
    } else {  // an e4m3 fits the upper half of a float
      const float2 both = __half22float2(quant::bit_cast<__half2>(halves));
      return __byte_perm(__float_as_uint(both.x), __float_as_uint(both.y), 0x7632);
    }
  }

  Own own_;
  int place_, rows_left_;
  const X* start_;
  uint32_t rows_[Own::kPasses];  // half the registers that addresses would take
};

}  // namespace gemm_dispatch::mma
