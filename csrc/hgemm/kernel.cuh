// A block multiplies one output tile at a time. Slices of K go from global memory through registers
// into shared memory: as floats, dequantised on the way if need be, or as int8 to be summed
// exactly.
#pragma once

#include <type_traits>

#include "hgemm/loaders.cuh"

namespace gemm_dispatch::hgemm {

// How an operand reaches shared memory. kDecoded serves the fp8 and the packed formats.
enum class Loading { kPlain, kDecoded, kInt8 };

template <Loading kLoading, Loading kX, class T, class Side, class Tile>
using Loader =
    std::conditional_t<kLoading == Loading::kPlain, PlainLoader<T, Side, Tile>,
                       std::conditional_t<kLoading == Loading::kDecoded,
                                          DecodingLoader<T, Side, Tile, kX == Loading::kDecoded>,
                                          Int8Loader<Side, Tile>>>;

__device__ __forceinline__ float multiply_add(float x, float w, float sum) {
  return fmaf(x, w, sum);
}

__device__ __forceinline__ int multiply_add(int xs, int ws, int sum) {
#if __CUDA_ARCH__ >= 610 && !defined(__ILUVATAR__)
  return __dp4a(xs, ws, sum);
#else
  GD_UNROLL
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(xs >> shift) * int8_t(ws >> shift);
  return sum;
#endif
}

// An int8 operand's scale for one row.
__device__ __forceinline__ float row_scale(const Source& source, int group, int row) {
  const Quantization& quantization = source.quantization;
  const int64_t at = quantization.scales.at(group, row, 0);
  return source.scales ? quant::load_scale(source.scales, quantization.scales_dtype, at) : 1.f;
}

template <class T, class Sum>
__device__ __forceinline__ T finish(Sum sum, float x_scale, float w_scale, T bias, float weight) {
  if constexpr (std::is_same_v<T, int>) {
    return sum;
  } else if constexpr (std::is_same_v<Sum, int>) {  // never fused, so that torch's ops agree
    return round_to<T>((__fmul_rn(float(sum) * x_scale, w_scale) + to_float(bias)) * weight);
  } else {
    return round_to<T>((sum + to_float(bias)) * weight);
  }
}

// 0 leaves it to the compiler, which would spill to fit a fourth short tile that decodes.
template <class Tile, Loading kW>
constexpr int kResidentBlocks = std::is_same_v<Tile, ShortTile> && kW == Loading::kDecoded ? 3 : 0;

// T is the type of the output, the bias and any plain operand.
template <class T, class Tile, Loading kX, Loading kW>
__global__ void __launch_bounds__(Tile::kThreads, kResidentBlocks<Tile, kW>)
    hgemm_kernel(const GemmShape shape, const GemmOperands operands) {
  using Rows = typename Tile::Rows;
  using Cols = typename Tile::Cols;
  using XLoader = Loader<kX, kX, T, Rows, Tile>;
  using WLoader = Loader<kW, kX, T, Cols, Tile>;
  using Cell = typename XLoader::Cell;
  static_assert(XLoader::kStep == WLoader::kStep && quant::kFp8Block % Cols::kSize == 0);
  __shared__ RowTiles<Rows::kSize> row_tiles;
  __shared__ Slice<Cell, Rows, Tile::kDepth> x_slice;
  __shared__ Slice<Cell, Cols, Tile::kDepth> w_slice;

  const Groups groups = Groups::of(shape, operands.counts);
  row_tiles.build(groups, PortableScan{});
  const int col_tiles = ceil_div(shape.n, Cols::kSize);
  const int tiles = row_tiles.size(groups) * col_tiles;
  const int row_thread = threadIdx.x / Cols::kThreads, col_thread = threadIdx.x % Cols::kThreads;
  const Source x{operands.x, shape.x, operands.x_scales, nullptr, shape.x_quantization, 1};
  const int block_rows = quant::block_rows(shape.w_quantization.format);
  const Source w{operands.w,           shape.w,   operands.w_scales, operands.w_extra,
                 shape.w_quantization, block_rows};
  XLoader x_loader(x);
  WLoader w_loader(w);

  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    // Locate the tile. The tail is a product of depth 0 with no scales and no bias.
    const Group group = row_tiles.find(groups, tile / col_tiles);
    const bool is_tail = group.index == groups.size;
    const int rows_before = (tile / col_tiles - group.first_tile) * Rows::kSize;
    const int first_row = group.first_row + rows_before, first_col = tile % col_tiles * Cols::kSize;
    const int rows = group.rows - rows_before, cols = shape.n - first_col;
    x_loader.seek(group.index, first_row);
    w_loader.seek(group.index, first_col);

    // Multiply each slice while the next one is on its way.
    Cell sums[Rows::kOwned][Cols::kOwned] = {};
    int depth = is_tail ? 0 : shape.k;
    x_loader.fetch(rows, depth);
    w_loader.fetch(cols, depth);
    while (depth > 0) {
      __syncthreads();
      x_loader.publish(x_slice);
      w_loader.publish(w_slice);
      __syncthreads();

      depth -= XLoader::kStep;
      x_loader.fetch(rows, depth);
      w_loader.fetch(cols, depth);

      GD_UNROLL
      for (int k = 0; k < Tile::kDepth; ++k) {
        Cell xs[Rows::kOwned], ws[Cols::kOwned];
        x_slice.read(k, row_thread, xs);
        w_slice.read(k, col_thread, ws);
        GD_UNROLL
        for (int i = 0; i < Rows::kOwned; ++i) {
          GD_UNROLL
          for (int j = 0; j < Cols::kOwned; ++j)
            sums[i][j] = multiply_add(xs[i], ws[j], sums[i][j]);
        }
      }
    }

    // Scale sums of int8, add the bias, weigh, round and store.
    const bool is_scaled = kX == Loading::kInt8 && !is_tail;
    const float* weights = std::is_same_v<T, __half> ? operands.routing.row_weights : nullptr;
    float x_scales[Rows::kOwned];
    GD_UNROLL
    for (int i = 0; i < Rows::kOwned; ++i) {
      const int row = Rows::position(row_thread, i);
      x_scales[i] = is_scaled && row < rows ? row_scale(x, group.index, first_row + row) : 1.f;
    }
    const T* bias = static_cast<const T*>(operands.bias) + shape.bias.at(group.index, 0, first_col);
    T* out = static_cast<T*>(operands.out) + shape.out.at(group.index, first_row, first_col);
    GD_UNROLL
    for (int j = 0; j < Cols::kOwned; ++j) {
      const int col = Cols::position(col_thread, j);
      if (col >= cols) continue;
      const float w_scale = is_scaled ? row_scale(w, group.index, first_col + col) : 1.f;
      const T offset = shape.has_bias && !is_tail ? bias[col * shape.bias.col] : T{};
      GD_UNROLL
      for (int i = 0; i < Rows::kOwned; ++i) {
        const int row = Rows::position(row_thread, i);
        if (row >= rows) continue;
        const float weight = weights && !is_tail ? weights[first_row + row] : 1.f;
        out[shape.out.at(0, row, col)] = finish(sums[i][j], x_scales[i], w_scale, offset, weight);
      }
    }
  }
}

}  // namespace gemm_dispatch::hgemm
