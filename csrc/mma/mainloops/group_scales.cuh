// The scales or the zero points of packed weights, which lie with N contiguous. A stage has a line
// of them for each span, whatever the size of a group, and zeros past the end of K.
#pragma once

#include "mma/call.cuh"
#include "mma/chunks.cuh"
#include "quant/formats.h"
#include "quant/scales.cuh"

namespace gemm_dispatch::mma {

template <class Tiling, class Element, int kSpan = quant::kPack, bool kIsExtra = false>
class GroupPart {
  static constexpr int kLines = ceil_div(Tiling::kDepth, kSpan),
                       kPerChunk = kChunk / sizeof(Element);
  static constexpr int kChunks = Tiling::kCols / kPerChunk;
  static_assert(kLines * kChunks <= Tiling::kThreads && Tiling::kStrips == 1);

 public:
  struct alignas(kChunk) Stage {
    Element lines[kLines][Tiling::kCols];
  };

  __device__ __forceinline__ void seek(const Call& call, const Tile& tile, Seat<Tiling> seat) {
    thread_ = seat.thread;
    GD_UNROLL
    for (int pair = 0; pair < 2; ++pair)
      places_[pair] = call.columns.place(seat.col(0) + 2 * pair, Tiling::kCols);
    const int col =
        call.columns.source_at(thread_ % kChunks * kPerChunk, tile.first_col, Tiling::kCols);
    bytes_ = bytes_within<sizeof(Element)>(call.shape.n - col);
    const void* part = kIsExtra ? call.operands.w_extra : call.operands.w_scales;
    start_ = static_cast<const Element*>(part) + strides(call).at(tile.group, 0, 0) + col;
  }

  __device__ __forceinline__ void load(const Call& call, Stage& stage, int step,
                                       bool is_due) const {
    const unsigned k = step * Tiling::kDepth + thread_ / kChunks * kSpan;
    const unsigned group = k >> (31 - __clz(call.shape.w_quantization.group_size));
    copy_async<kChunk>(shared_address(&stage) + thread_ * kChunk,
                       start_ + group * strides(call).col, k < call.shape.k ? bytes_ : 0,
                       is_due && thread_ < kLines * kChunks);
  }

  // Gives int4's scales the type of the result, if they have the other one of 16 bits.
  __device__ __forceinline__ void settle(const Call& call, Stage& stage) const {
    if constexpr (sizeof(Element) == 2) {
      const DType stored = call.shape.w_quantization.scales_dtype;
      if (stored == call.shape.dtype || thread_ >= kLines * kChunks) return;
      Element* own = stage.lines[0] + thread_ * kPerChunk;
      GD_KEEP_LOOP
      for (int i = 0; i < kPerChunk; ++i) {
        const float scale = quant::scale_from(own[i], stored);
        own[i] = stored == DType::kFloat16 ? __bfloat16_as_ushort(round_to<BFloat16>(scale))
                                           : __half_as_ushort(round_to<__half>(scale));
      }
    }
  }

  // For one of the thread's columns.
  __device__ __forceinline__ Element read(const Stage& stage, int line, int col) const {
    using Two = std::conditional_t<sizeof(Element) == 1, uint16_t, uint32_t>;
    const Two two = *reinterpret_cast<const Two*>(&stage.lines[line][places_[col / 2]]);
    return Element(two >> col % 2 * 8 * sizeof(Element));
  }

 private:
  __device__ __forceinline__ static const Strides& strides(const Call& call) {
    return kIsExtra ? call.shape.w_quantization.extra : call.shape.w_quantization.scales;
  }

  unsigned thread_;
  int places_[2], bytes_;
  const Element* start_;
};

template <class Tiling, Format kFormat>
using GroupScales = GroupPart<Tiling, quant::ScaleBits<kFormat>, quant::scale_span(kFormat)>;

template <class Tiling>
using ZeroPoints = GroupPart<Tiling, uint8_t, quant::kPack, true>;

}  // namespace gemm_dispatch::mma
