// The pre-norm GEMM for any card from Ampere on, and for any strides.
#include "common/async_copy.cuh"
#include "prenorm/kernel.cuh"

namespace gemm_dispatch::prenorm {
namespace {

// Every thread fills its share of a stage: with cp.async if it can, else an element at a time.
template <class Tiling>
class ThreadLoader {
 public:
  static constexpr int kThreads = kSummingThreads;
  struct Storage {};

  ThreadLoader(const GemmShape& shape, const GemmOperands& operands, int)
      : a_(static_cast<const uint16_t*>(operands.x)),
        b_(static_cast<const float*>(operands.w)),
        a_strides_(shape.x),
        b_strides_(shape.w),
        is_aligned_(shape.alignment == 16 && shape.x.col == 1 && shape.w.col == 1) {}

  __device__ __forceinline__ void init(Storage&) const {}

  template <class Add>
  __device__ __forceinline__ void stream(Storage&, typename Tiling::Stage* stages, Work work,
                                         Add add) const {
    constexpr int kStages = Tiling::kStages;
    const int steps = ceil_div(work.ks.size(), Tiling::kDepth);
    GD_KEEP_LOOP
    for (int step = 1 - kStages; step < steps; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();  // this step is here for all, and the last one's stage is free
      if (const int ahead = step + kStages - 1; ahead < steps) {
        const Range ks = work.ks.piece(ahead, Tiling::kDepth);
        fill(stages[ahead % kStages].a, a_, a_strides_, work.rows, ks);
        fill(stages[ahead % kStages].b, b_, b_strides_, work.cols, ks);
      }
      commit_copies();
      if (step >= 0) add(stages[step % kStages], step);
    }
  }

 private:
  // Past the end of `ks` it writes zeros.
  template <class Panel, class T>
  __device__ __forceinline__ void fill(Panel& panel, const T* array, Strides strides, Range rows,
                                       Range ks) const {
    constexpr int kVectors = Panel::kVectors, kVector = sizeof(uint4) / sizeof(T);
    const int vector = threadIdx.x % kVectors, k = ks.first + vector * kVector;
    const int wanted = greater(lesser(ks.end - k, kVector), 0);
    for (int row = threadIdx.x / kVectors; row < rows.size(); row += kThreads / kVectors) {
      const T* from = array + strides.at(0, rows.first + row, wanted ? k : 0);
      uint4& to = panel.at(row, vector);
      if (is_aligned_) {
        copy_async<sizeof to>(shared_address(&to), from, wanted * int(sizeof(T)));
      } else {
        alignas(uint4) T values[kVector];
        GD_UNROLL
        for (int i = 0; i < kVector; ++i) values[i] = i < wanted ? from[i * strides.col] : T(0);
        to = *reinterpret_cast<uint4*>(values);
      }
    }
  }

  const uint16_t* a_;
  const float* b_;
  Strides a_strides_, b_strides_;
  bool is_aligned_;
};

// They fit the 99 KB of shared memory that some cards have.
template <int kCols>
using PlanFor = PrenormPlan<Tiling<128, kCols, 128, 2>, ThreadLoader>;

}  // namespace

std::unique_ptr<Plan> plan(const GemmShape& shape, int64_t squares_part, int64_t squares_row,
                           int tile_rows, int ways) {
  const Strides squares{squares_part, squares_row, 0};
  if (shape.n <= 24) return std::make_unique<PlanFor<24>>(shape, squares, tile_rows, ways);
  return std::make_unique<PlanFor<32>>(shape, squares, tile_rows, ways);
}

}  // namespace gemm_dispatch::prenorm
