// b is a few rows, so the time is that of reading a. A block streams one tile of a's rows through
// a ring of stages, with all of b's beside them, which come from L2.
#pragma once

#include "prenorm/prenorm.h"
#include "prenorm/results.cuh"
#include "prenorm/warp_sums.cuh"

namespace gemm_dispatch::prenorm {

struct Range {
  int first, end;

  __device__ __forceinline__ int size() const { return end - first; }

  __device__ __forceinline__ Range piece(int index, int most) const {
    return {first + index * most, first + index * most + lesser(size() - index * most, most)};
  }

  // One of `shares` nearly equal ones, made of whole `unit`s.
  __device__ __forceinline__ Range share(int index, Divisor shares, int unit) const {
    const int units = ceil_div(size(), unit), least = units / shares;
    const int extra = units - least * shares;
    const auto edge = [&](int i) {
      return lesser(first + (least * i + extra * i / shares) * unit, end);
    };
    return {edge(index), edge(index + 1)};
  }
};

// What one block multiplies.
struct Work {
  Range rows, cols, ks;
};

template <class Loader>
struct Params {
  Loader loader;
  Results results;  // with a part for each share
  int m, k, tile_rows;
  Divisor parts, ways, col_tiles;
};

template <class Tiling, class Loader>
struct Shared {
  union {
    typename Tiling::Stage stages[Tiling::kStages];
    typename WarpSums<Tiling>::Totals totals;
  };
  typename Loader::Storage loader;
};

template <class Tiling, class Loader>
__global__ void __launch_bounds__(Loader::kThreads, 1)
    tf32_hc_prenorm_gemm_kernel(const __grid_constant__ Params<Loader> params) {
  constexpr int kCols = Tiling::kCols, kDepth = Tiling::kDepth;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<Tiling, Loader>*>(memory);
  const Loader& loader = params.loader;

  loader.init(shared.loader);

  // Blocks are numbered [row tile, part, way, column tile].
  int block = blockIdx.x;
  const auto next_digit = [&](Divisor base) {
    const int rest = block / base, digit = block - rest * base;
    block = rest;
    return digit;
  };
  const int n = params.results.n;
  const Range cols = Range{0, n}.piece(next_digit(params.col_tiles), kCols);
  const int way = next_digit(params.ways), part = next_digit(params.parts);
  const Range rows = Range{0, params.m}.piece(block, params.tile_rows);
  const Range ks =
      Range{0, params.k}.share(part, params.parts, kPartBlock).share(way, params.ways, kDepth);

  await_previous_kernel();
  WarpSums<Tiling> sums;
  loader.stream(shared.loader, shared.stages, {rows, cols, ks}, [&](auto& stage, int step) {
    sums.add(stage, rows.size(), ks.size() - step * kDepth);
  });

  __syncthreads();
  if (threadIdx.x < kSummingThreads) sums.write(shared.totals);
  __syncthreads();

  // A thread keeps to one column, and only the first column tile has the squares.
  constexpr int kPassRows = Loader::kThreads / (kCols + 1);
  const int top = threadIdx.x / (kCols + 1), col = threadIdx.x % (kCols + 1);
  if (top >= kPassRows || (col < kCols ? col >= cols.size() : cols.first > 0)) return;
  const int share = part * params.ways + way, result_col = col < kCols ? cols.first + col : n;
  float* result = &params.results.at(share, rows.first + top, result_col);
  const int64_t pass_stride = kPassRows * params.results.row_stride(result_col);
  GD_UNROLL
  for (int pass = 0; pass < ceil_div(Tiling::kRows, kPassRows); ++pass) {
    const int row = top + pass * kPassRows;
    float total = 0;
    GD_UNROLL
    for (const auto& slice : shared.totals) total += slice[lesser(row, Tiling::kRows - 1)][col];
    if (row < rows.size()) result[pass * pass_stride] = total;
  }
}

template <class Tiling, template <class> class LoaderOf>
class PrenormPlan final : public Plan {
  using Loader = LoaderOf<Tiling>;

 public:
  PrenormPlan(const GemmShape& shape, Strides squares, int tile_rows, int ways)
      : shape_(shape),
        squares_(squares),
        tile_rows_(tile_rows),
        ways_(ways),
        launch_(reinterpret_cast<const void*>(tf32_hc_prenorm_gemm_kernel<Tiling, Loader>),
                Loader::kThreads, sizeof(Shared<Tiling, Loader>)),
        adder_(shape, ways) {
    if (tile_rows < 1 || tile_rows > Tiling::kRows || ways < 1) {
      throw std::invalid_argument("no pre-norm kernel has a tile of this size");
    }
  }

  size_t scratch_bytes() const override { return ways_ > 1 ? adder_.scratch_bytes() : 0; }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    const Results results{static_cast<float*>(operands.out), operands.squares, shape_.out, squares_,
                          shape_.n};
    const int col_tiles = greater(ceil_div(shape_.n, Tiling::kCols), 1);
    launch_(ceil_div(shape_.rows, tile_rows_) * col_tiles * shape_.groups * ways_, stream,
            Params<Loader>{Loader(shape_, operands, tile_rows_),
                           ways_ > 1 ? adder_.shares_in(operands.scratch) : results, shape_.rows,
                           shape_.k, tile_rows_, Divisor(shape_.groups), Divisor(ways_),
                           Divisor(col_tiles)});
    if (ways_ > 1) adder_.launch(operands.scratch, results, stream);
  }

 private:
  GemmShape shape_;
  Strides squares_;
  int tile_rows_, ways_;
  Launch launch_;
  ShareAdder adder_;
};

}  // namespace gemm_dispatch::prenorm
