// The strips for 4-bit weights and FP8 activations. They widen both to bf16, which is exact, and
// holds mxfp4's scale too. int4's multiplies sums, so a quad's four packs must lie in one group.
#pragma once

#include "gemv/fp8_rows.cuh"
#include "gemv/packed_strip.cuh"

namespace gemm_dispatch::gemv {

template <class X, Format kFormat>
class NibbleFp8Weights : public PackedWeights<X, kFormat> {
  using Base = PackedWeights<X, kFormat>;
  using Wide = __nv_bfloat16;
  using Widener = quant::Widener<Wide, Base::kIsInt4 ? Format::kInt4 : Format::kMxfp4>;

 public:
  using Base::Base;
  using typename Base::Weights;

 protected:
  // Pair j of a word of weights meets byte j of each of two words of x, which are 16 k apart.
  __device__ __forceinline__ static uint32_t pair_of(uint32_t near, uint32_t far, int j) {
    const uint32_t halves = quant::widen_fp8(__byte_perm(near, far, 0x40 + 0x11 * j), 0);
    return quant::bit_cast<uint32_t>(
        __float22bfloat162_rn(__half22float2(quant::bit_cast<__half2>(halves))));
  }

  // Adds one load. `input(word, j)` is such a pair, and `x_scales` are those of the lane's two sums
  // in each column.
  template <class Input>
  __device__ __forceinline__ void add(const Weights& weights, int load, Input input,
                                      const float (&x_scales)[2]) {
    const float scales[] = {this->value_of(weights.scales[load][0]),
                            this->value_of(weights.scales[load][1])};
    const auto weight = [&](int side, int word, int j) {
      const Widener widener{
          round_to<Wide>(Base::kIsInt4 ? quant::kRest<Wide, Format::kInt4> : scales[side])};
      return quant::bit_cast<uint32_t>(widener(weights.values.at[load][side].word[word], j));
    };
    float raw[4] = {};
    GD_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int word = i / 2, j = i % 2 * 2;
      const uint32_t inputs[] = {input(word, j), input(word, j + 1)};
      mma_sync<Wide>(
          raw,
          {weight(0, word, j), weight(1, word, j), weight(0, word, j + 1), weight(1, word, j + 1)},
          inputs);
    }
    GD_UNROLL
    for (int side = 0; side < 2; ++side) {
      // Only a quad's first lane is sure to lie within K.
      const float column = Base::kIsInt4 ? rounded(__shfl_sync(~0u, scales[side], 0, 4)) : 1;
      GD_UNROLL
      for (int i = 0; i < 2; ++i) {
        this->sum_[2 * side + i] += raw[2 * side + i] * (x_scales[i] * column);
      }
    }
  }

 private:
  __device__ __forceinline__ float rounded(float scale) const {
    const DType dtype = this->shape_->dtype;
    return dtype == DType::kFloat16    ? to_float(round_to<__half>(scale))
           : dtype == DType::kBFloat16 ? to_float(round_to<Wide>(scale))
                                       : scale;
  }
};

template <Format kFormat>
class NibbleFp8Strip : public QuantizedRows<NibbleFp8Weights<E4m3, kFormat>> {
  using Base = QuantizedRows<NibbleFp8Weights<E4m3, kFormat>>;

 public:
  using Base::Base;

  __device__ __forceinline__ void accumulate(const typename Base::Weights& weights, int first_k) {
    const uint32_t scale = this->fetch_x_scale(first_k);
    const auto x = this->fetch_inputs(first_k);
    GD_UNROLL
    for (int i = 0; i < Base::kLoads; ++i) {
      const auto input = [&](int word, int j) {
        return Base::pair_of(x.at[i][0].word[word], x.at[i][1].word[word], j);
      };
      this->add(weights, i, input, {Base::of_sum(scale, 0), Base::of_sum(scale, 1)});
    }
  }
};

// A quad's quarter of a block is what meets one word of each pack.
template <class T, Format kFormat>
class QuantizingNibbleStrip : public QuarteredRows<NibbleFp8Weights<T, kFormat>> {
  using Base = QuarteredRows<NibbleFp8Weights<T, kFormat>>;

 public:
  static constexpr bool kNeedsRowScales = true;

  __device__ __forceinline__ QuantizingNibbleStrip(const GemmShape& shape,
                                                   const GemmOperands& operands, Rows rows,
                                                   Column low, Column high)
      : Base(shape, operands, rows, low, high, lane_in_quad() * quant::kPack + quad() % 4 * 4) {}

  __device__ __forceinline__ void accumulate(const typename Base::Weights& weights, int first_k) {
    uint32_t plain[Base::kLoads][4];
    GD_UNROLL
    for (int i = 0; i < 4 * Base::kLoads; ++i) {
      const int ahead = i / 4 * Base::kLoadDepth + i / 2 % 2 * 16;
      const auto* words = reinterpret_cast<const uint32_t*>(this->own_x_ + first_k + ahead);
      plain[i / 4][i % 4] = load_bits(words + i % 2, this->in_k(first_k, ahead));
    }
    const float scale = Base::of_sums(this->row_scale_);
    GD_UNROLL
    for (int i = 0; i < Base::kLoads; ++i) {
      const typename Base::Share share(plain[i], this->row_scale_);
      const auto input = [&](int word, int j) {
        const uint32_t pair = Base::pair_of(share.words[0], share.words[1], j);
        return quad() % 4 == word ? pair : 0;
      };
      this->add(weights, i, input, {scale, scale});
    }
  }
};

}  // namespace gemm_dispatch::gemv
