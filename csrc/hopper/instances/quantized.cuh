#pragma once

#include "hopper/fp8_mainloop.cuh"
#include "hopper/gather_loader.cuh"
#include "hopper/grouped_plan.cuh"
#include "hopper/instances.h"
#include "hopper/int8_mainloop.cuh"
#include "hopper/loader.cuh"
#include "hopper/nibble_mainloop.cuh"
#include "hopper/quantizing_epilogue.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Columns>
using QuantizedMainloop = std::conditional_t<
    Stages::kFormat == Format::kFp8Block, Fp8Mainloop<Stages, Columns>,
    std::conditional_t<Stages::kFormat == Format::kInt8, Int8Mainloop<Stages, Columns>,
                       NibbleMainloop<Stages, Columns>>>;

template <DType kType, Format kFormat>
std::unique_ptr<Plan> QuantizedKernels<kType, kFormat>::grouped(const GemmShape& shape,
                                                                const Variant& variant) {
  using Tilings = typename QuantizedTilings<kFormat>::Plain;
  return plan_for_tiling<Tilings>(variant.rows, variant.cols, [&](auto tiling) {
    using Buffers = Stages<ElementOf<kType>, kFormat, Major::K, decltype(tiling)>;
    using Made =
        GroupedPlan<Buffers, TmaLoader, PlainColumns, QuantizedMainloop<Buffers, PlainColumns>>;
    return std::make_unique<Made>(shape, variant, PlainColumns{});
  });
}

template <DType kType, Format kFormat>
std::unique_ptr<Plan> QuantizedKernels<kType, kFormat>::gathered(const GemmShape& shape,
                                                                 moe::Activation activation,
                                                                 const Variant& variant) {
  using T = ElementOf<kType>;
  using Columns = RegroupedGateColumns;
  using Tilings = typename QuantizedTilings<kFormat>::Gather;
  return plan_for_tiling<Tilings>(variant.rows, variant.cols, [&](auto tiling) {
    using Tiling = decltype(tiling);
    using Buffers = Stages<T, kFormat, Major::K, Tiling>;
    constexpr bool kQuantizes =
        kFormat == Format::kFp8Block && Tiling::kCols == 2 * quant::kFp8Block;
    using Epilogue = std::conditional_t<kQuantizes, QuantizingEpilogue<T, Tiling, Columns>,
                                        StoreEpilogue<T, Tiling, Columns>>;
    using Made =
        GroupedPlan<Buffers, GatherLoader, Columns, QuantizedMainloop<Buffers, Columns>, Epilogue>;
    return std::make_unique<Made>(shape, variant, Columns(activation, shape.n));
  });
}

}  // namespace gemm_dispatch::hopper
