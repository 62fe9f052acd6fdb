// Reads a scale in the type that its checkpoint has. Converting it waits for the load, so a kernel
// may keep the two halves apart.
#pragma once

#include "common/codes.h"
#include "common/device.cuh"

namespace gemm_dispatch::quant {

__device__ __forceinline__ uint32_t scale_bits(const void* scales, DType dtype, int64_t at = 0) {
  if (dtype == DType::kFloat32) return static_cast<const uint32_t*>(scales)[at];
  if (dtype == DType::kE8m0) return static_cast<const uint8_t*>(scales)[at];
  return static_cast<const uint16_t*>(scales)[at];
}

__device__ __forceinline__ float scale_from(uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat32) return float_with_bits(bits);
  if (dtype == DType::kBFloat16) return float_with_bits(bits << 16);
  return dtype == DType::kE8m0 ? decode_exact_e8m0(bits) : to_float(__ushort_as_half(bits));
}

__device__ __forceinline__ float load_scale(const void* scales, DType dtype, int64_t at = 0) {
  return scale_from(scale_bits(scales, dtype, at), dtype);
}

}  // namespace gemm_dispatch::quant
