// From a finished sum to the output. With 8-bit operands the output's type is free, so it is a
// run-time choice rather than more kernels.
#pragma once

#include "quant/scales.cuh"

namespace gemm_dispatch::gemv {

struct Place {
  int group, row, col;
};

class Results {
 public:
  __device__ __forceinline__ Results(const GemmShape& shape, const GemmOperands& operands)
      : shape_(shape), operands_(operands) {}

  __device__ __forceinline__ void write(Place place, float sum) const {
    if (shape_.has_bias && !is_tail(place)) sum += bias(shape_.bias.at(place.group, 0, place.col));
    if (shape_.dtype == DType::kBFloat16) {
      out<__nv_bfloat16>(place) = round_to<__nv_bfloat16>(sum);
    } else if (shape_.dtype == DType::kFloat16) {
      const float* weights = operands_.routing.row_weights;
      if (weights && !is_tail(place)) sum *= weights[place.row];
      out<__half>(place) = round_to<__half>(sum);
    } else {
      out<float>(place) = sum;
    }
  }

  __device__ __forceinline__ void write(Place place, int sum) const {
    if (shape_.dtype == DType::kInt32) {
      out<int>(place) = sum;
      return;
    }
    const auto scale = [&](const void* scales, const Quantization& quantization, int row) {
      if (!scales || is_tail(place)) return 1.f;
      return quant::load_scale(scales, quantization.scales_dtype,
                               quantization.scales.at(place.group, row, 0));
    };
    const float x_scale = scale(operands_.x_scales, shape_.x_quantization, place.row);
    const float w_scale = scale(operands_.w_scales, shape_.w_quantization, place.col);
    write(place, __fmul_rn(float(sum) * x_scale, w_scale));  // never fused with the bias
  }

 private:
  __device__ __forceinline__ bool is_tail(Place place) const {
    return place.group == shape_.groups;
  }

  __device__ __forceinline__ float bias(int64_t at) const {
    return load_as_float(operands_.bias, shape_.dtype, at);
  }

  template <class T>
  __device__ __forceinline__ T& out(Place place) const {
    return static_cast<T*>(operands_.out)[shape_.out.at(place.group, place.row, place.col)];
  }

  const GemmShape& shape_;
  const GemmOperands& operands_;
};

}  // namespace gemm_dispatch::gemv
