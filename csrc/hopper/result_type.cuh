// The type of a kernel's result. With 8-bit activations only the epilogue depends on it, so there
// it is chosen at run time, which halves the kernels to compile.
#pragma once

#include <cutlass/numeric_conversion.h>

#include "common/gemm.h"

namespace gemm_dispatch::hopper {

struct EitherHalf {
  uint16_t bits;
};

template <class T>
class ResultType {
 public:
  explicit ResultType(const GemmShape& shape) : is_float16_(shape.dtype == DType::kFloat16) {}

  // Calls `use` with a value of that type.
  template <class Use>
  __device__ __forceinline__ auto with(Use use) const {
    if constexpr (std::is_same_v<T, EitherHalf>) {
      return is_float16_ ? use(cutlass::half_t{}) : use(cutlass::bfloat16_t{});
    } else {
      return use(T{});
    }
  }

  __device__ __forceinline__ float widened(const T& value) const {
    return with([&](auto type) { return float(reinterpret_cast<const decltype(type)&>(value)); });
  }

 private:
  bool is_float16_;
};

template <class T>
__device__ __forceinline__ uint32_t rounded_pair(const float* two) {
  const auto rounded = cutlass::NumericArrayConverter<T, float, 2>{}({two[0], two[1]});
  return reinterpret_cast<const uint32_t&>(rounded);
}

}  // namespace gemm_dispatch::hopper
