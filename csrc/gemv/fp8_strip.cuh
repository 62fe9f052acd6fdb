// The strip for fp8_block weights. It widens them to 16 bits, which is exact, and scales each
// block's fp32 sums.
#pragma once

#include "gemv/strips.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::gemv {

enum class E4m3 : uint8_t {};

// Bytes 2 * j and 2 * j + 1 of a word of e4m3, as two of T.
template <class T>
__device__ __forceinline__ uint32_t widen_fp8(uint32_t word, int j) {
  using quant::bit_cast;
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(word >> 16 * j)));
#else
  // With its exponent at the foot of a half's, an e4m3 is right but for the bias, subnormals and
  // all. Only its NaN carries out of that exponent when 1 is added, and that makes a half's NaN.
  constexpr uint32_t kBoth = 0x10001;
  const uint32_t on_top = __byte_perm(word, 0, j == 0 ? 0x1404 : 0x3424);
  halves = quant::masked_into(on_top >> 1, 0x3f80 * kBoth, on_top & 0x8000 * kBoth);
  halves = quant::masked_into(halves + 0x0080 * kBoth, 0x4000 * kBoth, halves);
  halves = bit_cast<uint32_t>(__hmul2_rn(bit_cast<__half2>(halves), quant::pair_of<__half>(256)));
#endif
  if constexpr (std::is_same_v<T, __half>) return halves;
  const float2 floats = __half22float2(bit_cast<__half2>(halves));
  return __byte_perm(__float_as_uint(floats.x), __float_as_uint(floats.y), 0x7632);
}

// X is __half, __nv_bfloat16 or E4m3. A step is one block of K.
template <class X>
class Fp8Strip : public RowMajorStrip<X, 8, 2> {
  using Base = RowMajorStrip<X, 8, 2>;
  static constexpr bool kXIsFp8 = std::is_same_v<X, E4m3>;
  static constexpr int kBlock = quant::kFp8Block;
  static_assert(Base::kStep == kBlock);
  using Wide = std::conditional_t<kXIsFp8, __half, X>;

 public:
#if __CUDA_ARCH__ >= 900
  static constexpr int kResidentWarps = kXIsFp8 ? 32 : 24;
#else  // older cards need more registers for the same code
  static constexpr int kResidentWarps = 24;
#endif

  // To save registers a lane loads one scale of each operand, and gets the rest from other lanes.
  struct Weights {
    typename Base::Values values;
    float scale;  // the low column's in even lanes, the high one's in odd lanes
  };

  __device__ __forceinline__ Fp8Strip(const GemmShape& shape, const GemmOperands& operands,
                                      Rows rows, Column low, Column high)
      : Base(shape, operands, rows, low, high) {
    const Strides &w = shape.w_quantization.scales, &x = shape.x_quantization.scales;
    const Column column = lane_in_quad() % 2 ? high : low;
    w_scales_ = kept(static_cast<const float*>(operands.w_scales) +
                     w.at(column.group, unsigned(column.index) / kBlock, 0));
    if constexpr (kXIsFp8) {
      x_scales_ = kept(operands.x_scales + x.at(rows.group, rows.first + quad(), 0));
    }
  }

  __device__ __forceinline__ Weights fetch(int first_k, int next_k) const {
    const bool exists = lane_in_quad() % 2 ? this->exists_[1] : this->exists_[0];
    return {this->fetch_values(first_k, next_k),
            fetch_scale(w_scales_, this->shape_.w_quantization, first_k, exists)};
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, int first_k) {
    float x_scale = 1;
    if constexpr (kXIsFp8) {
      x_scale = fetch_scale(x_scales_, this->shape_.x_quantization, first_k, this->has_row(0));
    }
    const auto x = this->fetch_inputs(first_k);
    float raw[4] = {};
    GD_UNROLL
    for (int i = 0; i < Base::kLoads; ++i) multiply(raw, weights.values.at[i], x.at[i]);
    const auto of_column = [&](int side) { return __shfl_sync(~0u, weights.scale, side, 4); };
    const auto of_row = [&](int i) {
      return kXIsFp8 ? __shfl_sync(~0u, x_scale, 4 * (2 * lane_in_quad() + i)) : 1;
    };
    const float columns[] = {of_column(0), of_column(1)}, rows[] = {of_row(0), of_row(1)};
    GD_UNROLL
    for (int i = 0; i < 4; ++i) this->sum_[0][i] += raw[i] * (rows[i % 2] * columns[i / 2]);
  }

 private:
  __device__ __forceinline__ float fetch_scale(const float* start, const Quantization& quantization,
                                               int first_k, bool exists) const {
    const int64_t at = unsigned(first_k) / kBlock * quantization.scales.col;
    return __uint_as_float(load_bits(start + at, exists && first_k < this->shape_.k));
  }

  __device__ __forceinline__ static void multiply(float (&raw)[4], const Vector (&w)[2],
                                                  const Vector* x) {
    GD_UNROLL
    for (int p = 0; p < 4; ++p) {
      const auto weight = [&](int side, int j) { return widen_fp8<Wide>(w[side].word[p], j); };
      const auto input = [&](int j) {
        return kXIsFp8 ? widen_fp8<Wide>(x[0].word[p], j) : x[p / 2].word[p % 2 * 2 + j];
      };
      const uint32_t inputs[] = {input(0), input(1)};
      mma<Wide>(raw, {weight(0, 0), weight(1, 0), weight(0, 1), weight(1, 1)}, inputs);
    }
  }

  const float *w_scales_, *x_scales_ = nullptr;
};

}  // namespace gemm_dispatch::gemv
