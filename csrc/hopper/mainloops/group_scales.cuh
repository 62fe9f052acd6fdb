// The 4-bit formats' scales. They are stored with N contiguous, so that TMA can fetch them, and a
// tile's come as two boxes of (group, column): its gates' and its ups' if those lie apart, else its
// left half's and its right's.
#pragma once

#include "common/codes.h"
#include "hopper/weights.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Columns>
class GroupScales {
  using Tiling = typename Stages::Tiling;
  static constexpr bool kAreE8m0 = Stages::kFormat == Format::kMxfp4;
  using Bits = std::conditional_t<kAreE8m0, uint8_t, uint16_t>;

 public:
  static constexpr int kLanes = 0, kBoxCols = Tiling::kCols / 2;
  static constexpr int kPacks = Tiling::kDepth / quant::kPack;

  struct alignas(128) Stage {
    Bits boxes[2][kPacks * kBoxCols];
  };

  struct Feed {
    const GroupScales& scales;
    const Tile& tile;
    int lane;

    __device__ __forceinline__ void load(int step, Stage& stage,
                                         cutlass::arch::ClusterTransactionBarrier& barrier) const {
      barrier.expect_transaction(scales.groups_per_step_ * Tiling::kCols * sizeof(Bits));
      GD_UNROLL
      for (int box = 0; box < 2; ++box) {
        const int col = (tile.first_col >> scales.lie_apart_) + box * scales.box_distance_;
        cute::SM90_TMA_LOAD_3D::copy(&scales.map_, reinterpret_cast<uint64_t*>(&barrier),
                                     kEvictNormal, stage.boxes[box], col,
                                     step * scales.groups_per_step_, tile.group);
      }
    }
  };

  GroupScales(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : columns_(columns), conversions_(shape.w_quantization.scales_dtype != shape.dtype) {
    const int group_size = shape.w_quantization.group_size;
    const Strides& strides = shape.w_quantization.scales;
    lie_apart_ = columns.source(8) > 8;
    box_distance_ = lie_apart_ ? columns.source(8) : kBoxCols;
    groups_per_step_ = Tiling::kDepth / group_size;
    packs_ = ceil_div(shape.k, quant::kPack);
    const bool has_short_group = packs_ * quant::kPack % group_size != 0;
    first_unusual_step_ = conversions_ ? 0 : has_short_group ? packs_ / kPacks : INT32_MAX;
    for (int pack = 0; pack < kPacks; ++pack) {
      pack_offsets_[pack] = pack * quant::kPack / group_size * kBoxCols * sizeof(Bits);
    }
    map_ = tensor_map(operands.w_scales, sizeof(Bits),
                      {{shape.n, 1, kBoxCols},
                       {ceil_div(shape.k, group_size), strides.col, groups_per_step_},
                       {shape.groups, strides.group, 1}},
                      Box::kPacked);
  }

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&map_);
  }

  // How many bytes into a stage the first scale of one of the tile's columns is.
  __device__ __forceinline__ int place_of(int col) const {
    const int box = lie_apart_ ? col / 8 % 2 : col / kBoxCols;
    const int in_box = columns_.source(col) - box * box_distance_;
    return (box * kPacks * kBoxCols + in_box) * sizeof(Bits);
  }

  // A scale for each pack of the stage, and each column in `places`.
  template <class T, int kCols>
  __device__ __forceinline__ void read(const Stage& stage, int step, const int (&places)[kCols],
                                       T (&scales)[kPacks][kCols]) const {
    constexpr bool kIsHalf = std::is_same_v<T, __half>;
    GD_UNROLL
    for (int i = 0; i < kPacks * kCols; ++i) {
      const int pack = i / kCols, offset = kAreE8m0 ? pack * kBoxCols : pack_offsets_[pack];
      const Bits bits = *reinterpret_cast<const Bits*>(reinterpret_cast<const char*>(&stage) +
                                                       offset + places[i % kCols]);
      scales[pack][i % kCols] = !kAreE8m0 ? quant::bit_cast<T>(uint16_t(bits))
                                : kIsHalf ? round_to<T>(decode_e8m0(bits))
                                          : quant::bit_cast<T>(uint16_t(bits << 7));
    }
    if (!kAreE8m0 && step >= first_unusual_step_) mend(step, scales);
  }

 private:
  // The loop keeps this a branch. Without one it would be predicated, and cost the usual case as
  // much.
  template <class T, int kCols>
  __device__ __forceinline__ void mend(int step, T (&scales)[kPacks][kCols]) const {
    using Other = std::conditional_t<std::is_same_v<T, __half>, __nv_bfloat16, __half>;
    GD_KEEP_LOOP
    for (int left = conversions_; left > 0; --left) {
      GD_UNROLL
      for (int i = 0; i < kPacks * kCols; ++i) {
        T& scale = scales[i / kCols][i % kCols];
        scale = round_to<T>(to_float(quant::bit_cast<Other>(scale)));
      }
    }
    // TMA fills a short group's missing packs with nibbles of 0, which mean -8. Times a large scale
    // that is infinite, and times the zeros of x a NaN.
    GD_UNROLL
    for (int i = 0; i < kPacks * kCols; ++i) {
      if (i / kCols >= packs_ - step * kPacks) scales[i / kCols][i % kCols] = T{};
    }
  }

  CUtensorMap map_;
  Columns columns_;
  int lie_apart_, box_distance_;
  int groups_per_step_, pack_offsets_[kPacks];  // in bytes
  int conversions_;                             // 1 if the scales have the other 16-bit type
  int packs_, first_unusual_step_;
};

}  // namespace gemm_dispatch::hopper
