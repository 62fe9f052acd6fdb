// Finds the strip for a shape's formats. `use` is called with a Kind<Strip>, and makes the plan.
#pragma once

#include "common/plan.h"
#include "gemv/fp8_strip.cuh"
#include "gemv/nibble_fp8_strip.cuh"
#include "gemv/packed_strip.cuh"
#include "gemv/strips.cuh"

namespace gemm_dispatch::gemv {

template <class T>
struct Kind {
  using Type = T;
};

template <class Use>
std::unique_ptr<Plan> with_16_bit_type(DType dtype, Use use) {
  if (dtype == DType::kFloat16) return use(Kind<__half>{});
  if (dtype == DType::kBFloat16) return use(Kind<__nv_bfloat16>{});
  throw std::invalid_argument("gemv takes a plain x only in float16 or bfloat16");
}

// Of the strips for FP8 weights.
template <class Whole, class Halved, class Use>
std::unique_ptr<Plan> with_widest(const GemmShape& shape, Use use) {
  const bool is_whole = shape.alignment == sizeof(Vector) && shape.k % sizeof(Vector) == 0;
  return is_whole ? use(Kind<Whole>{}) : use(Kind<Halved>{});
}

// For packed weights that multiply a plain x.
template <bool kIsGuarded, class Use>
std::unique_ptr<Plan> with_packed_strip(const GemmShape& shape, Use use) {
  return with_16_bit_type(shape.dtype, [&](auto element) -> std::unique_ptr<Plan> {
    using T = typename decltype(element)::Type;
    switch (shape.w_quantization.format) {
      case Format::kInt4:
        return use(Kind<PackedStrip<T, Format::kInt4, kIsGuarded>>{});
      case Format::kInt4Zp:
        return use(Kind<PackedStrip<T, Format::kInt4Zp, kIsGuarded>>{});
      case Format::kNvfp4:
        return use(Kind<PackedStrip<T, Format::kNvfp4, kIsGuarded>>{});
      case Format::kMxfp4:
        return use(Kind<PackedStrip<T, Format::kMxfp4, kIsGuarded>>{});
      case Format::kBf12:
        if constexpr (kIsGuarded && !std::is_same_v<T, __half>)
          return use(Kind<PackedStrip<T, Format::kBf12>>{});
        [[fallthrough]];
      default:
        throw std::invalid_argument("this gemv kernel does not take these weights with a plain x");
    }
  });
}

// For any weights stored [N, K] that do.
template <class Use>
std::unique_ptr<Plan> with_row_major_strip(const GemmShape& shape, Use use) {
  if (shape.w_quantization.format != Format::kPlain) return with_packed_strip<true>(shape, use);
  return with_16_bit_type(shape.dtype, [&](auto element) {
    return use(Kind<PlainStrip<typename decltype(element)::Type>>{});
  });
}

// For one or two rows of a plain x, which the strip quantises if the weights need that.
template <class Use>
std::unique_ptr<Plan> with_decode_strip(const GemmShape& shape, Use use) {
  const Format format = shape.w_quantization.format;
  return with_16_bit_type(shape.dtype, [&](auto element) {
    using T = typename decltype(element)::Type;
    switch (format) {
      case Format::kFp8:
        return with_widest<QuantizingStrip<T, Format::kFp8, false>,
                           QuantizingStrip<T, Format::kFp8, true>>(shape, use);
      case Format::kFp8Block:
        return with_widest<QuantizingStrip<T, Format::kFp8Block, false>,
                           QuantizingStrip<T, Format::kFp8Block, true>>(shape, use);
      case Format::kInt4Fp8:
        return use(Kind<QuantizingNibbleStrip<T, Format::kInt4Fp8>>{});
      case Format::kMxfp4Fp8:
        return use(Kind<QuantizingNibbleStrip<T, Format::kMxfp4Fp8>>{});
      default:
        return with_row_major_strip(shape, use);
    }
  });
}

// For any pair of formats.
template <class Use>
std::unique_ptr<Plan> with_strip(const GemmShape& shape, Use use) {
  const Format x = shape.x_quantization.format, w = shape.w_quantization.format;
  if (x == Format::kInt8) return use(Kind<PlainStrip<int8_t>>{});
  if (w == Format::kInt4Fp8) return use(Kind<NibbleFp8Strip<Format::kInt4Fp8>>{});
  if (w == Format::kMxfp4Fp8) return use(Kind<NibbleFp8Strip<Format::kMxfp4Fp8>>{});
  if (quant::is_fp8(x)) return with_widest<Fp8Strip<false>, Fp8Strip<true>>(shape, use);
  if (shape.w.col == 1) return with_row_major_strip(shape, use);
  return with_16_bit_type(shape.dtype, [&](auto element) {
    return use(Kind<ColumnMajorStrip<typename decltype(element)::Type>>{});
  });
}

}  // namespace gemm_dispatch::gemv
