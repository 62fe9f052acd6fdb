// Two launches: one lists the groups as problems, and CUTLASS's persistent kernel solves them.
#pragma once

#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

#include "cutlass/epilogue.cuh"
#include "cutlass/problem_list.cuh"
#include "cutlass/tiles.h"

namespace gemm_dispatch::cutlass_grouped {

// CUTLASS prefetches its first stages without checking that K has that many, if it has none.
template <class Stock>
struct MmaOfAnyDepth : Stock {
  using Stock::Stock;

  template <class... Operands>
  __device__ void operator()(int steps, Operands&... operands) {
    if (steps > 0) Stock::operator()(steps, operands...);
  }
};

// CUTLASS's B is K by N, so weights stored [N, K] are column-major to it.
template <class T, class WeightLayout, class Tile>
struct Instance {
  using RowMajor = cutlass::layout::RowMajor;
  using Round =
      cutlass::epilogue::thread::LinearCombination<T, Tile::kVector, float, float,
                                                   cutlass::epilogue::thread::ScaleType::Nothing>;
  using Stock = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      T, RowMajor, cutlass::ComplexTransform::kNone, Tile::kVector,      // x
      T, WeightLayout, cutlass::ComplexTransform::kNone, Tile::kVector,  // w
      T, RowMajor,                                                       // out
      float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
      cutlass::gemm::GemmShape<Tile::kRows, Tile::kCols, Tile::kDepth>,
      cutlass::gemm::GemmShape<Tile::kWarpRows, Tile::kWarpCols, Tile::kDepth>,
      cutlass::gemm::GemmShape<16, 8, 16>, Round,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, Tile::kStages>::GemmKernel;

  // A type of its own, so that profilers show the instance and not a page of template arguments.
  struct Gemm : cutlass::gemm::kernel::GemmGrouped<
                    MmaOfAnyDepth<typename Stock::Mma>, Epilogue<typename Stock::Epilogue>,
                    typename Stock::ThreadblockSwizzle, Stock::kGroupScheduleMode> {};
};

template <class Gemm>
__global__ void __launch_bounds__(Gemm::kThreadCount)
    cutlass_grouped_kernel(const typename Gemm::Params params) {
  extern __shared__ __align__(16) char shared[];
  await_previous_kernel();
  Gemm()(params, *reinterpret_cast<typename Gemm::SharedStorage*>(shared));
}

template <class T, class WeightLayout, class Tile>
class GroupedPlan final : public Plan {
  using Gemm = typename Instance<T, WeightLayout, Tile>::Gemm;
  static_assert(sizeof(typename Gemm::SharedStorage) <= 99 * 1024);

 public:
  explicit GroupedPlan(const GemmShape& shape)
      : shape_(shape),
        launch_({reinterpret_cast<const void*>(cutlass_grouped_kernel<Gemm>), Gemm::kThreadCount,
                 sizeof(typename Gemm::SharedStorage)},
                shape.device),
        tiles_(Groups::of(shape, nullptr).max_tiles(Tile::kRows) * ceil_div(shape.n, Tile::kCols)) {
  }

  size_t scratch_bytes() const override {
    return ProblemList::size_for(shape_) * ProblemList::kBytesPerProblem;
  }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    const ProblemList list(shape_, operands.scratch);
    write_problems_(shape_, operands, list, stream);

    const auto as_elements = [](const void** addresses) {
      return reinterpret_cast<T**>(const_cast<void**>(addresses));
    };
    const int blocks = launch_.clusters(stream, tiles_);
    const typename Gemm::Arguments arguments(
        list.extents, list.size, blocks, {}, as_elements(list.x.addresses),
        as_elements(list.w.addresses), as_elements(list.terms_addresses),
        as_elements(list.out.addresses), list.x.strides, list.w.strides, list.out.strides,
        list.out.strides);
    launch_(blocks, stream, typename Gemm::Params(arguments));
  }

 private:
  GemmShape shape_;
  ProblemWriter write_problems_;
  PersistentLaunch launch_;
  int64_t tiles_;
};

template <class T, class Tile>
std::unique_ptr<Plan> plan_typed(const GemmShape& shape) {
  if (w_is_k_major(shape)) {
    return std::make_unique<GroupedPlan<T, cutlass::layout::ColumnMajor, Tile>>(shape);
  }
  return std::make_unique<GroupedPlan<T, cutlass::layout::RowMajor, Tile>>(shape);
}

template <class Tile>
std::unique_ptr<Plan> plan_tiled(const GemmShape& shape) {
  return shape.dtype == DType::kFloat16 ? plan_typed<cutlass::half_t, Tile>(shape)
                                        : plan_typed<cutlass::bfloat16_t, Tile>(shape);
}

}  // namespace gemm_dispatch::cutlass_grouped
