// Packed weights, and their strip for a 16-bit x. A lane's load has one scale, or in nvfp4 two.
#pragma once

#include "common/codes.h"
#include "gemv/strips.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::gemv {

// Past K the scales are zeros. Unless it is guarded, those of int4 must have the type of x.
template <class X, Format kFormat, bool kIsGuarded = true,
          class Base = RowMajorStrip<X, quant::value_bits(kFormat),
                                     quant::has_nibbles(kFormat) ? 2 : 1, kIsGuarded>>
class PackedWeights : public Base {
  static_assert(Base::kLaneDepth == quant::kPack);

 protected:
  static constexpr bool kIsInt4 = quant::is_int4(kFormat), kIsNvfp4 = kFormat == Format::kNvfp4;
  static constexpr bool kHasZeros = kFormat == Format::kInt4Zp;
  using Part = quant::ScaleBits<kFormat>;

  // As it was loaded: converting it there would wait for it. The second is the rest of an fp32, or
  // nvfp4's next scale.
  struct Scale {
    uint32_t first, second, zero;
  };

 public:
  // bf12 fits 24 in a decode step, but would spill in a third block of the GEMM.
  static constexpr int kResidentWarps = Base::kHasBales ? 23 : 20;

  struct Weights {
    typename Base::Values values;
    Scale scales[Base::kLoads][2];
  };

  __device__ __forceinline__ PackedWeights(const GemmShape& shape, const GemmOperands& operands,
                                           Rows rows, Column low, Column high)
      : Base(shape, operands, rows, low, high) {
    GD_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Column column = side == 0 ? low : high;
      const int64_t at = shape.w_quantization.scales.at(column.group, column.index, 0);
      scales_[side] = opaque(static_cast<const Part*>(operands.w_scales) + (at << has_two_parts()));
      const int64_t extra = shape.w_quantization.extra.at(column.group, column.index, 0);
      if constexpr (kHasZeros)
        zeros_[side] = opaque(static_cast<const uint8_t*>(operands.w_extra) + extra);
      if constexpr (kIsNvfp4) {
        const bool exists =
            this->exists_[side] && column.group < shape.groups;  // the tail has none
        global_scales_[side] =
            load_bits(static_cast<const float*>(operands.w_extra) + extra, exists);
      }
    }
  }

  __device__ __forceinline__ Weights fetch(int first_k, int next_k) const {
    const Quantization& quantization = this->shape_->w_quantization;
    Weights weights{this->fetch_values(first_k, next_k)};
    GD_UNROLL
    for (int i = 0; i < Base::kLoads; ++i) {
      const int ahead = i * Base::kLoadDepth;
      const unsigned group = group_of(first_k + ahead + lane_in_quad() * quant::kPack);
      const int64_t at = (group << has_two_parts()) * quantization.scales.col;
      const int64_t next = kIsNvfp4 ? quantization.scales.col : 1;
      const bool has_second =
          kIsNvfp4 ? this->in_k(first_k, ahead + quant::kPack / 2) : has_two_parts();
      GD_UNROLL
      for (int side = 0; side < 2; ++side) {
        const bool exists = this->exists_[side] && this->in_k(first_k, ahead);
        Scale& scale = weights.scales[i][side];
        scale.first = load_bits(scales_[side] + at, exists);
        scale.second = load_bits(scales_[side] + at + next, exists && has_second);
        if constexpr (kHasZeros)
          scale.zero = load_bits(zeros_[side] + group * quantization.extra.col, exists);
      }
    }
    if constexpr (!kIsGuarded) prefetch_scales(next_k);
    return weights;
  }

  __device__ __forceinline__ void prefetch(int first_k) const {
    Base::prefetch(first_k);
    if constexpr (!kIsGuarded) prefetch_scales(first_k);
  }

 protected:
  __device__ __forceinline__ float global_scale(int side) const {
    return kIsNvfp4 ? __uint_as_float(global_scales_[side]) : 1;
  }

  __device__ __forceinline__ float value_of(Scale scale) const {
    if constexpr (!kIsInt4) return decode_e8m0(Part(scale.first));
    const DType dtype = this->shape_->w_quantization.scales_dtype;
    const float as_half = __half2float(__ushort_as_half(scale.first));
    const uint32_t order = dtype == DType::kFloat32 ? 0x5410 : 0x1054;
    const float as_float = __uint_as_float(__byte_perm(scale.first, scale.second, order));
    return dtype == DType::kFloat16 ? as_half : as_float;
  }

 private:
  // Neighbouring columns' lie together, so half of a warp can share out a side's groups.
  __device__ __forceinline__ void prefetch_scales(int first_k) const {
    const Quantization& quantization = this->shape_->w_quantization;
    const int k = first_k + threadIdx.x % 16 * (Base::kStep / 16);
    const bool is_high = threadIdx.x % 32 >= 16, exists = k < this->shape_->k;
    prefetch_to_l2((is_high ? scales_[1] : scales_[0]) + group_of(k) * quantization.scales.col,
                   exists);
    if constexpr (kHasZeros)
      prefetch_to_l2((is_high ? zeros_[1] : zeros_[0]) + group_of(k) * quantization.extra.col,
                     exists);
  }

  __device__ __forceinline__ bool has_two_parts() const {
    return kIsGuarded && kIsInt4 && this->shape_->w_quantization.scales_dtype == DType::kFloat32;
  }

  __device__ __forceinline__ unsigned group_of(unsigned k) const {
    constexpr int kFixed = quant::scale_span(kFormat);
    return k >> (31 - __clz(kIsInt4 ? this->shape_->w_quantization.group_size : kFixed));
  }

  const Part* scales_[2];
  const uint8_t* zeros_[2];
  uint32_t global_scales_[2];
};

template <class T, Format kFormat, bool kIsGuarded = true>
class PackedStrip : public PackedWeights<T, kFormat, kIsGuarded> {
  using Base = PackedWeights<T, kFormat, kIsGuarded>;
  using Widener = quant::Widener<T, kFormat>;

 public:
  using Base::Base;

  __device__ __forceinline__ void accumulate(const typename Base::Weights& weights, int first_k) {
    const auto x = this->fetch_inputs(first_k);
    Widener wideners[Base::kLoads][2];
    GD_UNROLL
    for (int i = 0; i < 2 * Base::kLoads; ++i)
      wideners[i / 2][i % 2] = widener(weights.scales[i / 2][i % 2]);
    quant::with_quickest(wideners, [&](const auto& chosen, uint32_t zero) {
      multiply(weights.values, zero, chosen, x);
    });
  }

  __device__ __forceinline__ void finish() {
    GD_UNROLL
    for (int i = 0; i < 4; ++i) {
      this->sum_[i] *= this->global_scale(i / 2) * quant::kRest<T, kFormat>;
    }
  }

 private:
  template <class Wideners>
  __device__ __forceinline__ void multiply(const typename Base::Values& values, uint32_t zero,
                                           const Wideners& wideners,
                                           const typename Base::Inputs& x) {
    GD_UNROLL
    for (int i = 0; i < Base::kLoads; ++i) {
      quant::Word<kFormat> words[2][4];
      GD_UNROLL
      for (int w = 0; w < 8; ++w) words[w / 4][w % 4] = word_of(values, i, w / 4, w % 4) + zero;
      GD_UNROLL
      for (int j = 0; j < 4; ++j) {
        GD_UNROLL
        for (int t = 0; t < 4; t += 2) {
          const auto weight = [&](int side, int word) {
            return quant::bit_cast<uint32_t>(wideners[i][side](words[side][word], j));
          };
          mma_sync<T>(this->sum_, {weight(0, t), weight(1, t), weight(0, t + 1), weight(1, t + 1)},
                      x.at[i][j].word + t);
        }
      }
    }
  }

  // The one whose pairs meet word `t` of each vector of x.
  __device__ __forceinline__ static quant::Word<kFormat> word_of(
      const typename Base::Values& values, int load, int side, int t) {
    if constexpr (Base::kHasBales) {
      // Memory is quicker if a quad's vectors are neighbours, though each bale's lanes then hold a
      // plane of the other's:  | 0 1 | 2 0 | 1 2 |
      const auto in = [&](int v) { return values.at[v][side].word[t % 2 * 2 + t / 2]; };
      const bool is_second = lane_in_quad() >= 2;
      const uint32_t middle = __shfl_xor_sync(~0u, is_second ? in(0) : in(2), 2);
      return {is_second ? in(1) : in(0), middle, is_second ? in(2) : in(1)};
    } else {
      return values.at[load][side].word[t];
    }
  }

  __device__ __forceinline__ Widener widener(typename Base::Scale scale) const {
    if constexpr (Base::kIsNvfp4) {
      return Widener::of(int8_t(scale.first), int8_t(scale.second));
    } else if constexpr (Base::kHasZeros) {
      return Widener::of(rounded(scale), scale.zero);
    } else {
      return {rounded(scale)};
    }
  }

  __device__ __forceinline__ T rounded(typename Base::Scale scale) const {
    if constexpr (Base::kIsInt4 && !kIsGuarded) return quant::bit_cast<T>(uint16_t(scale.first));
    return round_to<T>(this->value_of(scale));
  }
};

}  // namespace gemm_dispatch::gemv
