// The strip for int4 and mxfp4 weights. A lane's load is one pack, and so has one scale.
#pragma once

#include "common/codes.h"
#include "gemv/strips.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::gemv {

template <class T, Format kFormat>
class NibbleStrip : public RowMajorStrip<T, 4, 2> {
  using Base = RowMajorStrip<T, 4, 2>;
  static_assert(Base::kLaneDepth == quant::kPack);

  static constexpr bool kIsInt4 = kFormat == Format::kInt4;
  using Part = std::conditional_t<kIsInt4, uint16_t, uint8_t>;

  // As it was loaded: converting it there would wait for it. Only fp32 has a second part.
  struct Scale {
    uint32_t first, second;
  };

 public:
  static constexpr int kResidentWarps = 20;

  struct Weights {
    typename Base::Values values;
    Scale scales[Base::kLoads][2];
  };

  __device__ __forceinline__ NibbleStrip(const GemmShape& shape, const GemmOperands& operands,
                                         Rows rows, Column low, Column high)
      : Base(shape, operands, rows, low, high) {
    GD_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Column column = side == 0 ? low : high;
      const int64_t at = shape.w_quantization.scales.at(column.group, column.index, 0);
      scales_[side] = kept(static_cast<const Part*>(operands.w_scales) + (at << has_two_parts()));
    }
  }

  __device__ __forceinline__ Weights fetch(int first_k, int next_k) const {
    Weights weights{this->fetch_values(first_k, next_k)};
    GD_UNROLL
    for (int i = 0; i < Base::kLoads; ++i) {
      const int ahead = i * Base::kLoadDepth;
      const int64_t at = offset_of(first_k + ahead + lane_in_quad() * quant::kPack);
      GD_UNROLL
      for (int side = 0; side < 2; ++side) {
        const bool exists = this->exists_[side] && this->in_k(first_k, ahead);
        weights.scales[i][side] = {load_bits(scales_[side] + at, exists),
                                   load_bits(scales_[side] + at + 1, exists && has_two_parts())};
      }
    }
    return weights;
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, int first_k) {
    const auto x = this->fetch_inputs(first_k);
    GD_UNROLL
    for (int i = 0; i < Base::kLoads; ++i) {
      const quant::Pair<T> scales[] = {quant::pair_of<T>(value_of(weights.scales[i][0])),
                                       quant::pair_of<T>(value_of(weights.scales[i][1]))};
      GD_UNROLL
      for (int t = 0; t < 4; t += 2) {
        GD_UNROLL
        for (int j = 0; j < 4; ++j) {
          const auto weight = [&](int side, int word) {
            return quant::widen<T, kFormat>(weights.values.at[i][side].word[word], j, scales[side]);
          };
          mma<T>(this->sum_[0], {weight(0, t), weight(1, t), weight(0, t + 1), weight(1, t + 1)},
                 x.at[i][j].word + t);
        }
      }
    }
  }

 private:
  __device__ __forceinline__ bool has_two_parts() const {
    return kIsInt4 && this->shape_.w_quantization.scales_dtype == DType::kFloat32;
  }

  // How many parts into its column's scales that of k lies.
  __device__ __forceinline__ int64_t offset_of(unsigned k) const {
    const Quantization& quantization = this->shape_.w_quantization;
    const int shift = 31 - __clz(kIsInt4 ? quantization.group_size : quant::kPack);
    return (k >> shift << has_two_parts()) * quantization.scales.col;
  }

  __device__ __forceinline__ float value_of(Scale scale) const {
    if constexpr (!kIsInt4) return decode_e8m0(Part(scale.first));
    const DType dtype = this->shape_.w_quantization.scales_dtype;
    const float as_half = __half2float(__ushort_as_half(scale.first));
    const uint32_t order = dtype == DType::kFloat32 ? 0x5410 : 0x1054;
    const float as_float = __uint_as_float(__byte_perm(scale.first, scale.second, order));
    return dtype == DType::kFloat16 ? as_half : as_float;
  }

  const Part* scales_[2];
};

}  // namespace gemm_dispatch::gemv
