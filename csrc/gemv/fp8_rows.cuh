// The two ways in which a strip gets FP8 activations, whatever its weights are.
#pragma once

#include "gemv/strips.cuh"
#include "quant/narrow.cuh"

namespace gemm_dispatch::gemv {

// For an x that is quantised already.
template <class Weighted>
class QuantizedRows : public Weighted {
 public:
  __device__ __forceinline__ QuantizedRows(const GemmShape& shape, const GemmOperands& operands,
                                           Rows rows, Column low, Column high)
      : Weighted(shape, operands, rows, low, high),
        x_scales_(opaque(operands.x_scales +
                         shape.x_quantization.scales.at(rows.group, rows.first + quad(), 0))) {}

 protected:
  // That of the row that this lane loads.
  __device__ __forceinline__ uint32_t fetch_x_scale(int first_k) const {
    const unsigned block = unsigned(first_k) / quant::kFp8Block;
    return load_bits(x_scales_ + block * this->shape_->x_quantization.scales.col,
                     this->has_row() && first_k < this->shape_->k);
  }

  // From those, the scale of the lane's first or second sum in a column.
  __device__ __forceinline__ static float of_sum(uint32_t scale, int which) {
    return __uint_as_float(__shfl_sync(~0u, scale, 4 * (2 * lane_in_quad() + which)));
  }

 private:
  const float* x_scales_;
};

// For one or two 16-bit rows, which the strip quantises as it goes: that spares a decode step two
// launches. Conversions are what it runs short of, so each value is converted by one lane only. A
// row takes four of the mma's eight columns, and each of those has a quarter of a block and zeros
// elsewhere:
//
//              k ->
//   quad 0, 4  | x | . | . | . |     quads 0 to 3 are row 0, and 4 to 7 row 1
//   quad 1, 5  | . | x | . | . |
//   ...
template <class Weighted>
class QuarteredRows : public Weighted {
  using T = typename Weighted::X;
  static constexpr int kRowLanes = 16;

 public:
  // The lane's first value is `offset` into its row.
  __device__ __forceinline__ QuarteredRows(const GemmShape& shape, const GemmOperands& operands,
                                           Rows rows, Column low, Column high, int offset)
      : Weighted(shape, operands, rows, low, high),
        own_x_(opaque(static_cast<const T*>(operands.x) + offset +
                      shape.x.at(rows.group, rows.first + lesser(quad() / 4, rows.count - 1), 0))) {
  }

  // Those of its first row and its last.
  __device__ __forceinline__ void use_row_scales(float first, float last) {
    row_scale_ = quad() < 4 ? first : last;
  }

  // For all of a warp's lanes.
  __device__ __forceinline__ float low_sum(int row) const { return total(0, row); }
  __device__ __forceinline__ float high_sum(int row) const { return total(1, row); }

 protected:
  using Share = quant::Fp8Share<T, kRowLanes>;

  // From the scale of the lane's values, that of its sums.
  __device__ __forceinline__ static float of_sums(float own_scale) {
    return __shfl_sync(~0u, own_scale, lane_in_quad() / 2 * kRowLanes);
  }

  const T* own_x_;
  float row_scale_ = 0;

 private:
  __device__ __forceinline__ float total(int side, int row) const {
    const float own = this->sum_[2 * side] + this->sum_[2 * side + 1];
    return __shfl_sync(~0u, own, 2 * row, 4) + __shfl_sync(~0u, own, 2 * row + 1, 4);
  }
};

}  // namespace gemm_dispatch::gemv
