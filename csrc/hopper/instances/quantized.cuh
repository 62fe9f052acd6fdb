#pragma once

#include "hopper/gather_loader.cuh"
#include "hopper/grouped_plan.cuh"
#include "hopper/instances.h"
#include "hopper/loader.cuh"
#include "hopper/mainloops/fp8_mainloop.cuh"
#include "hopper/mainloops/int8_mainloop.cuh"
#include "hopper/mainloops/nibble_fp8_mainloop.cuh"
#include "hopper/mainloops/nibble_mainloop.cuh"
#include "hopper/mainloops/wide_fp8_mainloop.cuh"
#include "hopper/quantizing_epilogue.cuh"
#include "hopper/wide_epilogue.cuh"

namespace gemm_dispatch::hopper {

// In MainloopKind's order.
template <class Stages, class Columns>
using MainloopOf = std::tuple_element_t<
    size_t(Stages::Tiling::kMainloop),
    std::tuple<WgmmaMainloop<Stages>, Fp8Mainloop<Stages, Columns>, Int8Mainloop<Stages, Columns>,
               NibbleMainloop<Stages, Columns>, NibbleMainloop<Stages, Columns>,
               WideFp8Mainloop<Stages, Columns>, Fp8Mainloop<Stages, Columns>,
               NibbleFp8Mainloop<Stages, Columns>>>;

// Whether a tile has a whole block of each row of a layer's activations.
template <Format kFormat, class Tiling, class Columns>
constexpr bool kQuantizes =
    kFormat == Format::kFp8Block && Columns::kOutputs == 1 && Tiling::kCols == 2 * quant::kFp8Block;

template <class T, Format kFormat, class Tiling, class Columns>
using EpilogueOf = std::conditional_t<
    Tiling::kIsWide, WideEpilogue<T, Tiling, Columns, kQuantizes<kFormat, Tiling, Columns>>,
    std::conditional_t<kQuantizes<kFormat, Tiling, Columns>, QuantizingEpilogue<T, Tiling, Columns>,
                       StoreEpilogue<T, Tiling, Columns>>>;

template <DType kType, Format kFormat, template <class...> class Loader, class Tiling,
          class Columns>
std::unique_ptr<Plan> plan_quantized(const GemmShape& shape, const Variant& variant, Tiling,
                                     const Columns& columns) {
  using T = ElementOf<kType>;
  using Buffers = Stages<T, kFormat, Major::K, Tiling>;
  using Made = GroupedPlan<Buffers, Loader, Columns, MainloopOf<Buffers, Columns>,
                           EpilogueOf<T, kFormat, Tiling, Columns>>;
  return std::make_unique<Made>(shape, variant, columns);
}

template <DType kType, Format kFormat>
std::unique_ptr<Plan> QuantizedKernels<kType, kFormat>::grouped(const GemmShape& shape,
                                                                const Variant& variant) {
  return plan_for_tiling<kFormat, kGemm>(variant, [&](auto tiling) {
    return plan_quantized<kType, kFormat, TmaLoader>(shape, variant, tiling, PlainColumns{});
  });
}

template <DType kType, Format kFormat>
std::unique_ptr<Plan> QuantizedKernels<kType, kFormat>::gathered(const GemmShape& shape,
                                                                 moe::Activation activation,
                                                                 const Variant& variant) {
  const auto gated = [&](auto tiling) {
    return std::conditional_t<decltype(tiling)::kIsWide, BlockGateColumns, RegroupedGateColumns>(
        activation, shape.n);
  };
  if (variant.is_copied) {
    return plan_for_tiling<kFormat, kCopied>(variant, [&](auto tiling) {
      return plan_quantized<kType, kFormat, TmaLoader>(shape, variant, tiling, gated(tiling));
    });
  }
  return plan_for_tiling<kFormat, kGather>(variant, [&](auto tiling) {
    using Tiling = decltype(tiling);
    if constexpr (!Tiling::kIsWide) {
      if (activation.gating == moe::Gating::kNone) {
        return plan_quantized<kType, kFormat, GatherLoader>(
            shape, variant, typename Tiling::Coarse{}, Relu2Columns(activation, shape.n));
      }
    }
    return plan_quantized<kType, kFormat, GatherLoader>(shape, variant, tiling, gated(tiling));
  });
}

}  // namespace gemm_dispatch::hopper
