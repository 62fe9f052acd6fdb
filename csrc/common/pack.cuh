// For kernels that stream over rows.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/device.cuh"
#include "common/step.h"

namespace gemm_dispatch {

// What a thread moves at once: 16 bytes where the layout allows, else one element.
template <class T, int kCount>
struct Pack {
  using Element = T;
  static constexpr int kSize = kCount;

  // Not an array of T, which the compiler would unpack as soon as it is loaded, and so wait for.
  using Bits = std::conditional_t<kSize == 1, T, uint4>;
  Bits bits;

  __device__ __forceinline__ float operator[](int i) const {
    T elements[kSize];
    memcpy(static_cast<void*>(elements), &bits, sizeof bits);
    return to_float(elements[i]);
  }

  // Element i is `value(i)`, rounded.
  template <class Value>
  __device__ __forceinline__ static Pack of(Value value) {
    T elements[kSize];
    GD_UNROLL
    for (int i = 0; i < kSize; ++i) elements[i] = round_to<T>(value(i));
    Pack pack;
    memcpy(static_cast<void*>(&pack.bits), elements, sizeof elements);
    return pack;
  }

  __device__ __forceinline__ static Pack load(const void* array, int64_t index) {
    return {*reinterpret_cast<const Bits*>(static_cast<const T*>(array) + index)};
  }

  __device__ __forceinline__ void store(void* array, int64_t index) const {
    *reinterpret_cast<Bits*>(static_cast<T*>(array) + index) = bits;
  }
};

// Calls `plan` with the widest Pack that divides `cols` and suits `layout`.
template <class Planner>
auto with_pack(DType dtype, int cols, TokenLayout layout, Planner plan) {
  const auto with_element = [&](auto element) {
    using T = decltype(element);
    constexpr int kVector = sizeof(uint4) / sizeof(T);
    const bool is_vectorised = layout.is_aligned && layout.col == 1 && cols % kVector == 0;
    return is_vectorised ? plan(Pack<T, kVector>{}) : plan(Pack<T, 1>{});
  };
  if (dtype == DType::kFloat32) return with_element(float{});
  return dtype == DType::kFloat16 ? with_element(__half{}) : with_element(__nv_bfloat16{});
}

}  // namespace gemm_dispatch
