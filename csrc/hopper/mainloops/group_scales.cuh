// The packed formats' scales and zero points. They are stored with N contiguous, so that TMA can
// fetch them, and a tile's come as two boxes of (group, column): its gates' and its ups' if those
// lie apart, else its left half's and its right's.
#pragma once

#include "common/codes.h"
#include "hopper/weights.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Columns>
class GroupScales {
  using Tiling = typename Stages::Tiling;
  using T = NativeOf<typename Stages::Result>;
  static constexpr Format kFormat = Stages::kFormat;
  static constexpr bool kIsInt4 = quant::is_int4(kFormat), kIsNvfp4 = kFormat == Format::kNvfp4;
  static constexpr bool kHasZeros = kFormat == Format::kInt4Zp;
  using Bits = quant::ScaleBits<kFormat>;

 public:
  using Widener = quant::Widener<T, kFormat>;
  static constexpr int kLanes = 0, kQuad = 4, kBoxCols = Tiling::kCols / 2;
  static constexpr int kPacks = Tiling::kDepth / quant::kPack;
  static constexpr int kSpan = quant::scale_span(kFormat);
  // TMA puts a box only at a multiple of 128 bytes.
  static constexpr int kBoxSize = greater(ceil_div(Tiling::kDepth, kSpan) * kBoxCols, 128);
  static constexpr int kBytesPerGroup = sizeof(Bits) + kHasZeros;

  // The scales' two boxes, and then any zero points'.
  struct alignas(128) Stage {
    uint8_t bytes[2 * kBoxSize * kBytesPerGroup];
  };

  struct Feed {
    const GroupScales& scales;
    const Tile& tile;
    int lane;

    __device__ __forceinline__ void load(int step, Stage& stage,
                                         cutlass::arch::ClusterTransactionBarrier& barrier) const {
      barrier.expect_transaction(scales.groups_per_step_ * Tiling::kCols * kBytesPerGroup);
      const int group = step * Tiling::kDepth >> scales.group_shift_;
      GD_UNROLL
      for (int i = 0; i < 2 * kMaps; ++i) {
        const int map = i / 2, box = i % 2;
        const int col = (tile.first_col >> scales.lie_apart_) + box * scales.box_distance_;
        uint8_t* to =
            stage.bytes + (map ? kZerosAt + box * kBoxSize : box * kBoxSize * sizeof(Bits));
        cute::SM90_TMA_LOAD_3D::copy(&scales.maps_[map], reinterpret_cast<uint64_t*>(&barrier),
                                     kEvictNormal, to, col, group, tile.group);
      }
    }
  };

  GroupScales(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : columns_(columns),
        conversions_(shape.w_quantization.scales_dtype != shape.dtype),
        are_float16_(shape.w_quantization.scales_dtype == DType::kFloat16),
        global_scales_(static_cast<const float*>(operands.w_extra)),
        global_strides_(shape.w_quantization.extra),
        n_(shape.n) {
    const int group_size = shape.w_quantization.group_size;
    lie_apart_ = columns.source(8) > 8;
    box_distance_ = lie_apart_ ? columns.source(8) : kBoxCols;
    slab_distance_ = place_of(kSlab), up_distance_ = place_of(8);
    group_shift_ = __builtin_ctz(group_size);
    groups_per_step_ = ceil_div(Tiling::kDepth, group_size);
    packs_ = ceil_div(shape.k, quant::kPack);
    const bool has_short_group = packs_ * quant::kPack % group_size != 0;
    first_unusual_step_ = conversions_ ? 0 : has_short_group ? packs_ / kPacks : INT32_MAX;
    for (int pack = 0; pack < kPacks; ++pack) {
      pack_offsets_[pack] = pack * quant::kPack / group_size * kBoxCols * sizeof(Bits);
    }
    const auto describe = [&](const void* part, int bytes, const Strides& strides) {
      return tensor_map(part, bytes,
                        {{shape.n, 1, kBoxCols},
                         {ceil_div(shape.k, group_size), strides.col, groups_per_step_},
                         {shape.groups, strides.group, 1}},
                        Box::kPacked);
    };
    maps_[0] = describe(operands.w_scales, sizeof(Bits), shape.w_quantization.scales);
    if constexpr (kHasZeros) maps_[1] = describe(operands.w_extra, 1, shape.w_quantization.extra);
  }

  __device__ __forceinline__ void prefetch_descriptors() const {
    for (const CUtensorMap& map : maps_) cute::prefetch_tma_descriptor(&map);
  }

  // How many scales into a stage the first of one of the tile's columns is.
  GD_HOST_DEVICE int place_of(int col) const {
    const int box = lie_apart_ ? col / 8 % 2 : col / kBoxCols;
    return box * kBoxSize + columns_.source(col) - box * box_distance_;
  }

  // The same, but for the pack that falls to a lane. See read().
  __device__ __forceinline__ int place_of(int col, int lane) const {
    return place_of(col) + offset_of(lane % kQuad) / sizeof(Bits);
  }

  // For up to four packs of the stage, and each column of a thread whose first is at `place`.
  template <int kCount, int kCols>
  __device__ __forceinline__ void read(const Stage& stage, int step, int first_pack, int place,
                                       int lane, Widener (&wideners)[kCount][kCols]) const {
    Widener own[kCols];
    GD_UNROLL
    for (int col = 0; col < kCols; ++col) {
      own[col] = widener(stage, first_pack, distance_of(col) + place);
    }
    if constexpr (kIsInt4) {
      if (step >= first_unusual_step_) mend(step * kPacks + first_pack + lane % kQuad, own);
    }
    if constexpr (kSpan >= kCount * quant::kPack) {
      for (auto& pack : wideners) memcpy(static_cast<void*>(pack), own, sizeof own);
    } else {
      exchange(own, wideners);
    }
  }

  // How many a row has.
  __device__ __forceinline__ int packs() const { return packs_; }

  // One scale, as it is stored.
  __device__ __forceinline__ Bits bits(const Stage& stage, int pack, int col, int place) const {
    return *bits_at(stage, pack, distance_of(col) + place);
  }

  // What int4's bits stand for.
  __device__ __forceinline__ float value_of(uint32_t bits) const {
    return are_float16_ ? to_float(quant::bit_cast<__half>(Bits(bits)))
                        : __uint_as_float(bits << 16);
  }

  // 1 if the scales have the other 16-bit type, and so must be rounded to the result's; else 0.
  __device__ __forceinline__ int conversions() const { return conversions_; }
  __device__ __forceinline__ float rounded(float scale) const {
    return are_float16_ ? to_float(round_to<__nv_bfloat16>(scale))
                        : to_float(round_to<__half>(scale));
  }

  // What nvfp4's finished sums are multiplied by.
  __device__ __forceinline__ float global_scale(const Tile& tile, int col) const {
    const int source = columns_.source(lesser(tile.first_col + col, n_ - 1));
    return tile.is_tail ? 0 : global_scales_[global_strides_.at(tile.group, source, 0)];
  }

 private:
  static constexpr int kMaps = 1 + kHasZeros, kZerosAt = 2 * kBoxSize * sizeof(Bits);

  // A quad's lanes have the same columns, so each makes only one pack's wideners.
  template <int kCols>
  __device__ __forceinline__ static void exchange(const Widener (&own)[kCols],
                                                  Widener (&wideners)[kQuad][kCols]) {
    constexpr int kWords = sizeof own / sizeof(uint32_t);
    uint32_t words[kWords], exchanged[kQuad][kWords];
    memcpy(words, own, sizeof own);
    GD_UNROLL
    for (int i = 0; i < kQuad * kWords; ++i) {
      exchanged[i % kQuad][i / kQuad] = __shfl_sync(~0u, words[i / kQuad], i % kQuad, kQuad);
    }
    memcpy(static_cast<void*>(wideners), exchanged, sizeof exchanged);
  }

  // In bytes, from a column's first scale to that of a pack.
  __device__ __forceinline__ int offset_of(int pack) const {
    return kIsInt4 ? pack_offsets_[pack] : pack * quant::kPack / kSpan * kBoxCols;
  }

  __device__ __forceinline__ const Bits* bits_at(const Stage& stage, int pack, int place) const {
    return reinterpret_cast<const Bits*>(stage.bytes + place * sizeof(Bits) + offset_of(pack));
  }

  // From the bits of the other 16-bit type.
  __device__ __forceinline__ static T converted(T scale) {
    using Other = std::conditional_t<std::is_same_v<T, __half>, __nv_bfloat16, __half>;
    return round_to<T>(to_float(quant::bit_cast<Other>(scale)));
  }

  // From a thread's first column to another of its own. It is the same for every thread.
  __device__ __forceinline__ int distance_of(int col) const {
    return Columns::kRegrouped ? col / 2 * slab_distance_ + col % 2 * up_distance_
                               : col / 2 * kSlab + col % 2 * 8;
  }

  __device__ __forceinline__ Widener widener(const Stage& stage, int pack, int place) const {
    const Bits* at = bits_at(stage, pack, place);
    if constexpr (kIsNvfp4) {
      return Widener::of(int8_t(at[0]), int8_t(at[kBoxCols]));
    } else if constexpr (kHasZeros) {
      const uint8_t zero = stage.bytes[kZerosAt + place + offset_of(pack) / sizeof(Bits)];
      return Widener::of(quant::bit_cast<T>(*at), zero);
    } else if constexpr (kIsInt4) {
      return {quant::bit_cast<T>(*at)};
    } else {
      return {quant::e8m0_as<T>(*at)};
    }
  }

  // The loop keeps this a branch. Without one it would be predicated, and cost the usual case as
  // much.
  template <int kCols>
  __device__ __forceinline__ void mend(int pack, Widener (&wideners)[kCols]) const {
    GD_KEEP_LOOP
    for (int left = conversions_; left > 0; --left) {
      GD_UNROLL
      for (Widener& widener : wideners) widener.scale = converted(widener.scale);
    }
    // TMA fills a short group's missing packs with nibbles of 0, which mean -8. Times a large scale
    // that is infinite, and times the zeros of x a NaN.
    GD_UNROLL
    for (Widener& widener : wideners) widener.scale = pack < packs_ ? widener.scale : T{};
  }

  CUtensorMap maps_[kMaps];
  Columns columns_;
  int lie_apart_, box_distance_, slab_distance_, up_distance_;
  int groups_per_step_, group_shift_;
  int pack_offsets_[kPacks];
  int conversions_;
  bool are_float16_;
  int packs_, first_unusual_step_;
  const float* global_scales_;
  Strides global_strides_;
  int n_;
};

}  // namespace gemm_dispatch::hopper
