#pragma once

#include "hopper/gather_loader.cuh"
#include "hopper/grouped_plan.cuh"
#include "hopper/instances.h"
#include "hopper/loader.cuh"
#include "hopper/mainloops/fp8_mainloop.cuh"
#include "hopper/mainloops/int8_mainloop.cuh"
#include "hopper/mainloops/nibble_fp8_mainloop.cuh"
#include "hopper/mainloops/packed_mainloop.cuh"
#include "hopper/mainloops/wide_fp8_mainloop.cuh"
#include "hopper/quantizing_epilogue.cuh"
#include "hopper/wide_epilogue.cuh"

namespace gemm_dispatch::hopper {

// In MainloopKind's order.
template <class Stages, class Columns>
using MainloopOf = std::tuple_element_t<
    size_t(Stages::Tiling::kMainloop),
    std::tuple<WgmmaMainloop<Stages>, Fp8Mainloop<Stages, Columns>, Int8Mainloop<Stages, Columns>,
               PackedMainloop<Stages, Columns>, PackedMainloop<Stages, Columns>,
               WideFp8Mainloop<Stages, Columns>, Fp8Mainloop<Stages, Columns>,
               NibbleFp8Mainloop<Stages, Columns>, PackedMainloop<Stages, Columns>>>;

// Whether a tile has a whole block of each row of a layer's activations.
template <Format kFormat, class Tiling, class Columns>
constexpr bool kQuantizes =
    kFormat == Format::kFp8Block && Columns::kOutputs == 1 && Tiling::kCols == 2 * quant::kFp8Block;

template <class T, Format kFormat, class Tiling, class Columns>
using EpilogueOf = std::conditional_t<
    Tiling::kIsWide, WideEpilogue<T, Tiling, Columns, kQuantizes<kFormat, Tiling, Columns>>,
    std::conditional_t<kQuantizes<kFormat, Tiling, Columns>, QuantizingEpilogue<T, Tiling, Columns>,
                       StoreEpilogue<T, Tiling, Columns>>>;

template <Format kFormat, template <class...> class Loader, class Tiling, class Columns>
std::unique_ptr<Plan> plan_quantized(const GemmShape& shape, const Variant& variant, Tiling,
                                     const Columns& columns) {
  const auto plan_in = [&](auto result) -> std::unique_ptr<Plan> {
    using T = decltype(result);
    using Buffers = Stages<T, kFormat, Major::K, Tiling>;
    using Made = GroupedPlan<Buffers, Loader, Columns, MainloopOf<Buffers, Columns>,
                             EpilogueOf<T, kFormat, Tiling, Columns>>;
    return std::make_unique<Made>(shape, variant, columns);
  };
  if constexpr (sizeof(InputOf<EitherHalf, kFormat>) == 1) {
    return plan_in(EitherHalf{});
  } else if (shape.dtype == DType::kBFloat16) {
    return plan_in(cutlass::bfloat16_t{});
  } else if constexpr (quant::takes_fp16(kFormat)) {
    return plan_in(cutlass::half_t{});
  } else {
    throw std::invalid_argument("hopper takes these weights only with bfloat16");
  }
}

template <Format kFormat>
std::unique_ptr<Plan> QuantizedKernels<kFormat>::grouped(const GemmShape& shape,
                                                         const Variant& variant) {
  return plan_for_tiling<kFormat, kGemm>(variant, [&](auto tiling) {
    return plan_quantized<kFormat, TmaLoader>(shape, variant, tiling, PlainColumns{});
  });
}

template <Format kFormat>
std::unique_ptr<Plan> QuantizedKernels<kFormat>::gathered(const GemmShape& shape,
                                                          moe::Activation activation,
                                                          const Variant& variant) {
  const auto gated = [&](auto tiling) {
    return std::conditional_t<decltype(tiling)::kIsWide, BlockGateColumns, RegroupedGateColumns>(
        activation, shape.n);
  };
  if (variant.is_copied) {
    return plan_for_tiling<kFormat, kCopied>(variant, [&](auto tiling) {
      return plan_quantized<kFormat, TmaLoader>(shape, variant, tiling, gated(tiling));
    });
  }
  return plan_for_tiling<kFormat, kGather>(variant, [&](auto tiling) {
    using Tiling = decltype(tiling);
    if constexpr (!Tiling::kIsWide) {
      if (activation.gating == moe::Gating::kNone) {
        return plan_quantized<kFormat, GatherLoader>(shape, variant, typename Tiling::Coarse{},
                                                     Relu2Columns(activation, shape.n));
      }
    }
    return plan_quantized<kFormat, GatherLoader>(shape, variant, tiling, gated(tiling));
  });
}

}  // namespace gemm_dispatch::hopper
