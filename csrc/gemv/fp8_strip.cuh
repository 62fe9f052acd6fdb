// The strip for fp8_block weights. It widens both operands to fp16, which is exact, and scales each
// block's fp32 sums.
#pragma once

#include "gemv/strips.cuh"
#include "quant/narrow.cuh"
#include "quant/scales.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::gemv {

enum class E4m3 : uint8_t {};

// Bytes 2 * j and 2 * j + 1 of a word of e4m3, as two halves.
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
  return halves;
}

// A step is one block of K. X is E4m3, or else a 16-bit float for a strip of at most two rows that
// quantises them as it goes, which spares a decode step two launches.
template <class X>
class Fp8Strip : public RowMajorStrip<X, 8, 2> {
  using Base = RowMajorStrip<X, 8, 2>;
  static constexpr bool kXIsFp8 = std::is_same_v<X, E4m3>;
  static constexpr int kBlock = quant::kFp8Block;
  static_assert(Base::kStep == kBlock);

 public:
#if __CUDA_ARCH__ >= 900
  static constexpr int kResidentWarps = kXIsFp8 ? 32 : 24;
#else  // older cards need more registers for the same code
  static constexpr int kResidentWarps = 24;
#endif

  // To save registers a lane loads one scale of each operand, and gets the rest from other lanes.
  struct Weights {
    typename Base::Values values;
    uint32_t scale;  // the low column's in even lanes, the high one's in odd lanes
  };

  __device__ __forceinline__ Fp8Strip(const GemmShape& shape, const GemmOperands& operands,
                                      Rows rows, Column low, Column high)
      : Base(shape, operands, rows, low, high) {
    const Strides &w = shape.w_quantization.scales, &x = shape.x_quantization.scales;
    const Column column = lane_in_quad() % 2 ? high : low;
    w_scales_ = kept(static_cast<const uint8_t*>(operands.w_scales) +
                     w.at(column.group, unsigned(column.index) / kBlock, 0) * scale_bytes());
    if constexpr (kXIsFp8) {
      x_scales_ = kept(operands.x_scales + x.at(rows.group, rows.first + quad(), 0));
    } else {
      const int row = threadIdx.x % 32 / kRowLanes;
      plain_ = kept(static_cast<const X*>(operands.x) +
                    shape.x.at(rows.group, rows.first + lesser(row, rows.count - 1), 0) +
                    plain_offset());
    }
  }

  __device__ __forceinline__ Weights fetch(int first_k, int next_k) const {
    Weights weights{this->fetch_values(first_k, next_k)};
    const bool exists =
        (lane_in_quad() % 2 ? this->exists_[1] : this->exists_[0]) && first_k < this->shape_.k;
    const int64_t step = this->shape_.w_quantization.scales.col * scale_bytes();
    weights.scale = load_bits(w_scales_ + unsigned(first_k) / kBlock * step, scale_bytes(), exists);
    return weights;
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, int first_k) {
    const Block x = block_of_x(first_k);
    float raw[4] = {};
    GD_UNROLL
    for (int i = 0; i < Base::kLoads; ++i) multiply(raw, weights.values.at[i], x.values[i]);
    const float scale = quant::scale_from(weights.scale, this->shape_.w_quantization.scales_dtype);
    const auto of_column = [&](int side) { return __shfl_sync(~0u, scale, side, 4); };
    const auto of_row = [&](int i) {
      return __shfl_sync(~0u, x.scale, kXIsFp8 ? 4 * (2 * lane_in_quad() + i) : kRowLanes * i);
    };
    const float columns[] = {of_column(0), of_column(1)}, rows[] = {of_row(0), of_row(1)};
    GD_UNROLL
    for (int i = 0; i < 4; ++i) this->sum_[0][i] += raw[i] * (rows[i % 2] * columns[i / 2]);
  }

 private:
  static constexpr int kRowLanes = 16;  // that share the quantising of a row

  // A lane's share of its quad's row, and the scale of the row that it loaded.
  struct Block {
    Vector values[Base::kLoads];
    float scale;
  };

  __device__ __forceinline__ static int plain_offset() {
    return threadIdx.x % kRowLanes * (kBlock / kRowLanes);
  }

  __device__ __forceinline__ int scale_bytes() const {
    return size_of(this->shape_.w_quantization.scales_dtype);
  }

  __device__ __forceinline__ Block block_of_x(int first_k) const {
    const int k = this->shape_.k;
    if constexpr (kXIsFp8) {
      const int64_t at = unsigned(first_k) / kBlock * this->shape_.x_quantization.scales.col;
      const uint32_t scale = load_bits(x_scales_ + at, this->has_row(0) && first_k < k);
      const auto x = this->fetch_inputs(first_k);
      return {{x.at[0][0], x.at[1][0]}, __uint_as_float(scale)};
    } else {
      const Vector plain = load(plain_ + first_k, plain_offset() < k - first_k);
      const quant::Fp8Share<X, kRowLanes> share(plain.word);
      Block block{{}, share.scale};
      GD_UNROLL
      for (int i = 0; i < 4 * Base::kLoads; ++i) {
        const int holder = quad() * kRowLanes + i / 4 * 8 + 2 * lane_in_quad() + i / 2 % 2;
        block.values[i / 4].word[i % 4] = __shfl_sync(~0u, share.words[i % 2], holder);
      }
      return block;
    }
  }

  __device__ __forceinline__ static void multiply(float (&raw)[4], const Vector (&w)[2],
                                                  const Vector& x) {
    GD_UNROLL
    for (int p = 0; p < 4; ++p) {
      const auto weight = [&](int side, int j) { return widen_fp8(w[side].word[p], j); };
      const uint32_t inputs[] = {widen_fp8(x.word[p], 0), widen_fp8(x.word[p], 1)};
      mma<__half>(raw, {weight(0, 0), weight(1, 0), weight(0, 1), weight(1, 1)}, inputs);
    }
  }

  const uint8_t* w_scales_;
  const float* x_scales_ = nullptr;
  const X* plain_ = nullptr;
};

}  // namespace gemm_dispatch::gemv
