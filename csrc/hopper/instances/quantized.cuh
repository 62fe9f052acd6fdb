#pragma once

#include "hopper/gather_loader.cuh"
#include "hopper/grouped_plan.cuh"
#include "hopper/instances.h"
#include "hopper/loader.cuh"
#include "hopper/mainloops/fp8_mainloop.cuh"
#include "hopper/mainloops/int8_mainloop.cuh"
#include "hopper/mainloops/nibble_mainloop.cuh"
#include "hopper/quantizing_epilogue.cuh"

namespace gemm_dispatch::hopper {

// In MainloopKind's order.
template <class Stages, class Columns>
using MainloopOf = std::tuple_element_t<
    size_t(Stages::Tiling::kMainloop),
    std::tuple<WgmmaMainloop<Stages>, Fp8Mainloop<Stages, Columns>, Int8Mainloop<Stages, Columns>,
               NibbleMainloop<Stages, Columns>>>;

template <DType kType, Format kFormat>
std::unique_ptr<Plan> QuantizedKernels<kType, kFormat>::grouped(const GemmShape& shape,
                                                                const Variant& variant) {
  return plan_for_tiling<kFormat, kGemm>(variant, [&](auto tiling) {
    using Buffers = Stages<ElementOf<kType>, kFormat, Major::K, decltype(tiling)>;
    using Made = GroupedPlan<Buffers, TmaLoader, PlainColumns, MainloopOf<Buffers, PlainColumns>>;
    return std::make_unique<Made>(shape, variant, PlainColumns{});
  });
}

template <DType kType, Format kFormat>
std::unique_ptr<Plan> QuantizedKernels<kType, kFormat>::gathered(const GemmShape& shape,
                                                                 moe::Activation activation,
                                                                 const Variant& variant) {
  using T = ElementOf<kType>;
  using Columns = RegroupedGateColumns;
  return plan_for_tiling<kFormat, kGather>(variant, [&](auto tiling) {
    using Tiling = decltype(tiling);
    using Buffers = Stages<T, kFormat, Major::K, Tiling>;
    constexpr bool kQuantizes =
        kFormat == Format::kFp8Block && Tiling::kCols == 2 * quant::kFp8Block;
    using Epilogue = std::conditional_t<kQuantizes, QuantizingEpilogue<T, Tiling, Columns>,
                                        StoreEpilogue<T, Tiling, Columns>>;
    using Made =
        GroupedPlan<Buffers, GatherLoader, Columns, MainloopOf<Buffers, Columns>, Epilogue>;
    return std::make_unique<Made>(shape, variant, Columns(activation, shape.n));
  });
}

}  // namespace gemm_dispatch::hopper
