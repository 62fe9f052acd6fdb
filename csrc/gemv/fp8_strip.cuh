// The strips for fp8 and fp8_block weights. They widen both operands to fp16, which is exact, and
// scale each block's fp32 sums: a scale for a whole row just has a stride of 0.
#pragma once

#include "gemv/strips.cuh"
#include "quant/narrow.cuh"
#include "quant/scales.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::gemv {

enum class E4m3 : uint8_t {};

using quant::widen_fp8;

// What the two strips share. A step is one block of K.
template <class X>
class Fp8Weights : public RowMajorStrip<X, 8, 2> {
  using Base = RowMajorStrip<X, 8, 2>;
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
    scales_ = kept(static_cast<const uint8_t*>(operands.w_scales) + at * scale_bytes());
  }

  __device__ __forceinline__ Weights fetch(int first_k, int next_k) const {
    Weights weights{this->fetch_values(first_k, next_k)};
    const bool exists =
        (lane_in_quad() % 2 ? this->exists_[1] : this->exists_[0]) && first_k < this->shape_.k;
    const int64_t step = this->shape_.w_quantization.scales.col * scale_bytes();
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
      mma<__half>(raw, {weight(0, 0), weight(1, 0), weight(0, 1), weight(1, 1)}, inputs);
    }
    const float scale = quant::scale_from(weights.scale, this->shape_.w_quantization.scales_dtype);
    const float columns[] = {__shfl_sync(~0u, scale, 0, 4), __shfl_sync(~0u, scale, 1, 4)};
    GD_UNROLL
    for (int i = 0; i < 4; ++i) this->sum_[0][i] += raw[i] * (x_scales[i % 2] * columns[i / 2]);
  }

 private:
  __device__ __forceinline__ int scale_bytes() const {
    return size_of(this->shape_.w_quantization.scales_dtype);
  }

  const uint8_t* scales_;
};

// For an x that is quantised already.
class Fp8Strip : public Fp8Weights<E4m3> {
 public:
#if __CUDA_ARCH__ >= 900
  static constexpr int kResidentWarps = 32;
#else  // older cards need more registers for the same code
  static constexpr int kResidentWarps = 24;
#endif

  __device__ __forceinline__ Fp8Strip(const GemmShape& shape, const GemmOperands& operands,
                                      Rows rows, Column low, Column high)
      : Fp8Weights(shape, operands, rows, low, high),
        x_scales_(kept(operands.x_scales +
                       shape.x_quantization.scales.at(rows.group, rows.first + quad(), 0))) {}

  __device__ __forceinline__ void accumulate(const Weights& weights, int first_k) {
    const int64_t at = block_of(first_k) * shape_.x_quantization.scales.col;
    const uint32_t scale = load_bits(x_scales_ + at, has_row(0) && first_k < shape_.k);
    const auto x = fetch_inputs(first_k);
    const auto of_row = [&](int i) {
      return __uint_as_float(__shfl_sync(~0u, scale, 4 * (2 * lane_in_quad() + i)));
    };
    add(weights, [&](int word, int j) { return widen_fp8(x.at[word / 4][0].word[word % 4], j); },
        {of_row(0), of_row(1)});
  }

 private:
  const float* x_scales_;
};

// For one or two rows of 16-bit T, which it quantises as it goes: that spares a decode step two
// launches. Conversions are what it runs short of, so each value is converted by one lane only. A
// row takes four of the mma's eight columns, and each of those has a quarter of the block and zeros
// elsewhere:
//
//              k ->
//   quad 0, 4  | x | . | . | . |     quads 0 to 3 are row 0, and 4 to 7 row 1
//   quad 1, 5  | . | x | . | . |
//   ...
template <class T, Format kFormat>
class QuantizingStrip : public Fp8Weights<T> {
  static constexpr int kRowLanes = 16;

 public:
  using typename Fp8Weights<T>::Weights;
  static constexpr int kResidentWarps = 24;
  static constexpr bool kNeedsRowScales = kFormat == Format::kFp8;

  __device__ __forceinline__ QuantizingStrip(const GemmShape& shape, const GemmOperands& operands,
                                             Rows rows, Column low, Column high)
      : Fp8Weights<T>(shape, operands, rows, low, high),
        x_(kept(static_cast<const T*>(operands.x) + offset() +
                shape.x.at(rows.group, rows.first + lesser(quad() / 4, rows.count - 1), 0))) {}

  // Those of its first row and its last.
  __device__ __forceinline__ void use_row_scales(float first, float last) {
    row_scale_ = quad() < 4 ? first : last;
  }

  __device__ __forceinline__ Vector fetch_plain(int first_k) const {
    return load(x_ + first_k, offset() < this->shape_.k - first_k);
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, int first_k) {
    accumulate(weights, fetch_plain(first_k));
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, const Vector& plain) {
    using Share = quant::Fp8Share<T, kRowLanes>;
    const bool is_power = this->shape_.w_quantization.has_power_scales;
    const float own_scale = kNeedsRowScales ? row_scale_ : Share::block_scale(plain.word, is_power);
    const Share share(plain.word, own_scale);
    uint32_t pairs[4];
    GD_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = widen_fp8(share.words[i / 2], i % 2);
    const auto input = [&](int word, int j) {
      return quad() % 4 == word / 2 ? pairs[word % 2 * 2 + j] : 0;
    };
    const float scale = __shfl_sync(~0u, own_scale, lane_in_quad() / 2 * kRowLanes);
    this->add(weights, input, {scale, scale});
  }

  // For all of a warp's lanes.
  __device__ __forceinline__ float low_sum(int row) const { return total(0, row); }
  __device__ __forceinline__ float high_sum(int row) const { return total(1, row); }

 private:
  // Where a lane's 8 values lie in a block: they meet two words of its weights.
  __device__ __forceinline__ static int offset() {
    return quad() / 2 % 2 * 64 + lane_in_quad() * 16 + quad() % 2 * 8;
  }

  __device__ __forceinline__ float total(int side, int row) const {
    const float own = this->sum_[0][2 * side] + this->sum_[0][2 * side + 1];
    return __shfl_sync(~0u, own, 2 * row, 4) + __shfl_sync(~0u, own, 2 * row + 1, 4);
  }

  const T* x_;
  float row_scale_ = 0;
};

// Loads come back in order, so x goes first, and is quantised while the weights are on their way.
template <class T, Format kFormat>
__device__ __forceinline__ void take_step(QuantizingStrip<T, kFormat>& strip, int k, int next_k) {
  const Vector plain = strip.fetch_plain(k);
  strip.accumulate(strip.fetch(k, next_k), plain);
}

}  // namespace gemm_dispatch::gemv
