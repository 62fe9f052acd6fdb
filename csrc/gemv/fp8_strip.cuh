// The strips for fp8 and fp8_block weights. They widen both operands to fp16, which is exact, and
// scale each block's fp32 sums: a scale for a whole row just has a stride of 0.
#pragma once

#include "gemv/fp8_rows.cuh"
#include "quant/narrow.cuh"
#include "quant/scales.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::gemv {

using quant::widen_fp8;

// What the two strips share. A step is one block of K.
template <class X, bool kIsHalved>
class Fp8Weights : public RowMajorStrip<X, 8, 2, true, kIsHalved> {
  using Base = RowMajorStrip<X, 8, 2, true, kIsHalved>;
  static_assert(Base::kStep == quant::kFp8Block);

 public:
  // To save registers a lane loads one scale, and gets the other from its neighbour.
  struct Weights {
    typename Base::Values values;
    uint32_t scale;  // the low column's in even lanes, the high one's in odd lanes
  };

  __device__ __forceinline__ Fp8Weights(const GemmShape& shape, const GemmOperands& operands,
                                        Rows rows, Column low, Column high)
      : Base(shape, operands, rows, low, high) {
    const Column column = lane_in_quad() % 2 ? high : low;
    const bool is_blocked = shape.w_quantization.format == Format::kFp8Block;
    const int row = is_blocked ? block_of(column.index) : column.index;
    const int64_t at = shape.w_quantization.scales.at(column.group, row, 0);
    scales_ = opaque(static_cast<const uint8_t*>(operands.w_scales) + at * scale_bytes());
  }

  __device__ __forceinline__ Weights fetch(int first_k, int next_k) const {
    Weights weights{this->fetch_values(first_k, next_k)};
    const bool exists =
        (lane_in_quad() % 2 ? this->exists_[1] : this->exists_[0]) && first_k < this->shape_->k;
    const int64_t step = this->shape_->w_quantization.scales.col * scale_bytes();
    weights.scale = load_bits(scales_ + block_of(first_k) * step, scale_bytes(), exists);
    return weights;
  }

 protected:
  __device__ __forceinline__ static unsigned block_of(unsigned index) {
    return index / quant::kFp8Block;
  }

  // `input(word, j)` is the pair of x that meets bytes 2 * j and 2 * j + 1 of that word of a lane's
  // weights. `x_scales` are those of the lane's two sums in each column.
  template <class Input>
  __device__ __forceinline__ void add(const Weights& weights, Input input,
                                      const float (&x_scales)[2]) {
    float raw[4] = {};
    GD_UNROLL
    for (int word = 0; word < 4 * Base::kLoads; ++word) {
      const auto weight = [&](int side, int j) {
        return widen_fp8(weights.values.at[word / 4][side].word[word % 4], j);
      };
      const uint32_t inputs[] = {input(word, 0), input(word, 1)};
      mma_sync<__half>(raw, {weight(0, 0), weight(1, 0), weight(0, 1), weight(1, 1)}, inputs);
    }
    const float scale = quant::scale_from(weights.scale, this->shape_->w_quantization.scales_dtype);
    const float columns[] = {__shfl_sync(~0u, scale, 0, 4), __shfl_sync(~0u, scale, 1, 4)};
    GD_UNROLL
    for (int i = 0; i < 4; ++i) this->sum_[i] += raw[i] * (x_scales[i % 2] * columns[i / 2]);
  }

 private:
  __device__ __forceinline__ int scale_bytes() const {
    return size_of(this->shape_->w_quantization.scales_dtype);
  }

  const uint8_t* scales_;
};

template <bool kIsHalved>
class Fp8Strip : public QuantizedRows<Fp8Weights<E4m3, kIsHalved>> {
  using Base = QuantizedRows<Fp8Weights<E4m3, kIsHalved>>;

 public:
  using Base::Base;
  using typename Base::Weights;
#if __CUDA_ARCH__ >= 900
  static constexpr int kResidentWarps = kIsHalved ? 24 : 32;
#else  // older cards need more registers for the same code
  static constexpr int kResidentWarps = 24;
#endif

  __device__ __forceinline__ void accumulate(const Weights& weights, int first_k) {
    const uint32_t scale = this->fetch_x_scale(first_k);
    const auto x = this->fetch_inputs(first_k);
    this->add(weights,
              [&](int word, int j) { return widen_fp8(x.at[word / 4][0].word[word % 4], j); },
              {Base::of_sum(scale, 0), Base::of_sum(scale, 1)});
  }
};

template <class T, Format kFormat, bool kIsHalved>
class QuantizingStrip : public QuarteredRows<Fp8Weights<T, kIsHalved>> {
  using Base = QuarteredRows<Fp8Weights<T, kIsHalved>>;

 public:
  using typename Base::Weights;
  static constexpr int kResidentWarps = 24;
  static constexpr bool kNeedsRowScales = kFormat == Format::kFp8;

  __device__ __forceinline__ QuantizingStrip(const GemmShape& shape, const GemmOperands& operands,
                                             Rows rows, Column low, Column high)
      : Base(shape, operands, rows, low, high, offset()) {}

  __device__ __forceinline__ Vector fetch_plain(int first_k) const {
    return load(this->own_x_ + first_k, offset() < this->shape_->k - first_k);
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, int first_k) {
    accumulate(weights, fetch_plain(first_k));
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, const Vector& plain) {
    using Share = typename Base::Share;
    const bool is_power = this->shape_->w_quantization.has_power_scales;
    const float own_scale =
        kNeedsRowScales ? this->row_scale_ : Share::block_scale(plain.word, is_power);
    const Share share(plain.word, own_scale);
    uint32_t pairs[4];
    GD_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = widen_fp8(share.words[i / 2], i % 2);
    const auto input = [&](int word, int j) {
      return quad() % 4 == word / 2 ? pairs[word % 2 * 2 + j] : 0;
    };
    const float scale = Base::of_sums(own_scale);
    this->add(weights, input, {scale, scale});
  }

 private:
  // Where a lane's 8 values lie in a block: they meet two words of its weights.
  __device__ __forceinline__ static int offset() {
    return quad() / 2 % 2 * 64 + lane_in_quad() * 16 + quad() % 2 * 8;
  }
};

// Loads come back in order, so x goes first, and is quantised while the weights are on their way.
template <class T, Format kFormat, bool kIsHalved>
__device__ __forceinline__ void take_step(QuantizingStrip<T, kFormat, kIsHalved>& strip, int k,
                                          int next_k) {
  const Vector plain = strip.fetch_plain(k);
  strip.accumulate(strip.fetch(k, next_k), plain);
}

}  // namespace gemm_dispatch::gemv
