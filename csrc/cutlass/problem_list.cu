#include "cutlass/problem_list.cuh"

#include "common/shuffle_scan.cuh"
#include "cutlass/grouped.h"

namespace gemm_dispatch::cutlass_grouped {
namespace {

constexpr int kThreads = kRowTileChunks;

struct Params {
  GemmShape shape;
  GemmOperands operands;
  ProblemList list;
  int64_t w_stride;
};

__global__ void __launch_bounds__(kThreads) write_problems_kernel(const Params params) {
  const auto& [shape, operands, list, w_stride] = params;
  __shared__ RowTiles<kWholeGroup> occupied;
  __shared__ ShuffleScan<> scan;
  await_previous_kernel();
  const Groups groups = Groups::of(shape, operands.counts);
  occupied.build(groups, scan);

  const int problem = blockIdx.x * kThreads + threadIdx.x;
  if (problem >= list.size) return;
  const Group group = problem < occupied.size(groups) ? occupied.find(groups, problem) : Group{};
  const bool is_tail = group.index == groups.size;

  const auto write = [problem](ProblemList::Operand operand, const void* base, int64_t offset,
                               int64_t stride) {
    operand.addresses[problem] = static_cast<const uint16_t*>(base) + offset;
    operand.strides[problem] = stride;
  };
  list.extents[problem] = {group.rows, shape.n, is_tail ? 0 : shape.k};
  write(list.x, operands.x, shape.x.at(group.index, group.first_row, 0), shape.x.row);
  write(list.w, operands.w, shape.w.at(is_tail ? 0 : group.index, 0, 0), w_stride);
  const auto* bias = static_cast<const uint16_t*>(operands.bias);
  const float* weights = operands.routing.row_weights;
  list.terms[problem] = {bias && !is_tail ? bias + shape.bias.at(group.index, 0, 0) : nullptr,
                         shape.bias.col, weights && !is_tail ? weights + group.first_row : nullptr};
  list.terms_addresses[problem] = list.terms + problem;
  write(list.out, operands.out, shape.out.at(group.index, group.first_row, 0), shape.out.row);
}

}  // namespace

void load() { load_kernel(write_problems_kernel); }

ProblemWriter::ProblemWriter()
    : launch_(reinterpret_cast<const void*>(write_problems_kernel), kThreads) {}

void ProblemWriter::operator()(const GemmShape& shape, const GemmOperands& operands,
                               const ProblemList& list, cudaStream_t stream) const {
  const int64_t w_stride = w_is_k_major(shape) ? shape.w.row : shape.w.col;
  launch_(ceil_div(list.size, kThreads), stream, Params{shape, operands, list, w_stride});
}

}  // namespace gemm_dispatch::cutlass_grouped
