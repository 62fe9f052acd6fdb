// Brings the 8-bit formats' scales into the stages. A tile's rows start anywhere and may be
// gathered, which TMA cannot follow, so the loader's warp copies them a float to a lane.
// Narrower scales go through its registers, and the arrival of its leader then publishes them.
#pragma once

#include "common/async_copy.cuh"
#include "hopper/operands.cuh"
#include "quant/scales.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::hopper {

// A scale for each row of a tile, placed so that one load gives a thread its rows of two units.
template <class Tiling>
struct RowScales {
  float4 quads[ceil_div(Tiling::kRows, 32) * 2][4];

  __device__ __forceinline__ float& of_row(unsigned row) {
    return (&quads[row / 16][row % 8 / 2].x)[row / 8 % 2 * 2 + row % 2];
  }

  __device__ __forceinline__ float2 of_unit(int unit, Seat seat) const {
    const float4 both = quads[unit / 2][seat.lane % 4];
    return unit % 2 ? float2{both.z, both.w} : float2{both.x, both.y};
  }

  // Replaces each sum of a tile's rows by `scaled(sum, its row's scale, its column in the tile)`.
  template <class Scaled>
  __device__ __forceinline__ void apply(const Tile& tile, Seat seat, TileSums<Tiling>& sums,
                                        Scaled scaled) const {
    const int rows = tile.rows;
    GD_UNROLL
    for (int unit = 0; unit < Tiling::kUnits; ++unit) {
      if (unit > 0 && unit % 4 == 0 && unit * kRowUnit >= rows) break;
      const float2 two = of_unit(unit, seat);
      GD_UNROLL
      for (int i = 0; i < Tiling::kSlabs * kSumsPerUnit; ++i) {
        const int slab = i / kSumsPerUnit, j = i % kSumsPerUnit;
        float& sum = sums.unit(slab, unit)[j];
        sum = scaled(sum, j % 2 ? two.y : two.x, seat.col<Tiling>(slab, j / 2));
      }
    }
  }
};

// Past the end of K it writes a zero: stale bits could be a NaN.
__device__ __forceinline__ void copy_scale(float& to, const void* from, bool exists = true) {
  copy_async<sizeof to>(shared_address(&to), from, exists ? sizeof to : 0);
}

static __device__ const float kMissingScale = 1;

// Where a tile's rows and columns have their first scales. Those past the last repeat it.
template <class Columns>
struct FloatScales {
  static constexpr int kLanes = 32;

  const float* x;
  const char* w;
  DType w_dtype;
  const int* row_tokens;         // null unless the GEMM gathers
  Strides x_strides, w_strides;  // the second in bytes
  Columns columns;
  int n;

  FloatScales(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : x(operands.x_scales),
        w(static_cast<const char*>(operands.w_scales)),
        w_dtype(shape.w_quantization.scales_dtype),
        row_tokens(operands.routing.row_tokens),
        x_strides(shape.x_quantization.scales),
        w_strides(shape.w_quantization.scales.times(size_of(w_dtype))),
        columns(columns),
        n(shape.n) {}

  __device__ __forceinline__ void prefetch_descriptors() const {}

  __device__ __forceinline__ const float* of_row(const Tile& tile, int row) const {
    const int at = tile.first_row + lesser(row, tile.rows - 1);
    return x + x_strides.at(tile.batch, Columns::kActivates && row_tokens ? row_tokens[at] : at, 0);
  }

  template <int kBlockRows>
  __device__ __forceinline__ const char* of_col(const Tile& tile, int col) const {
    const unsigned source = columns.source(lesser(tile.first_col + col, n - 1));
    return w + w_strides.at(tile.group, source / kBlockRows, 0);
  }

  template <class Tiling>
  __device__ __forceinline__ void copy_rows(const Tile& tile, int lane,
                                            RowScales<Tiling>& to) const {
    GD_KEEP_LOOP
    for (int row = lane; row < tile.rows; row += 32) {
      copy_scale(to.of_row(row), x ? of_row(tile, row) : &kMissingScale);
    }
  }
};

// One for each row and each column. They come with a tile's last stage.
template <class Tiling, class Columns>
struct RowAndColumnScales : FloatScales<Columns> {
  using FloatScales<Columns>::FloatScales;

  struct Stage {
    RowScales<Tiling> x;
    float w[greater(Tiling::kCols, kSlab)];

    template <class Sum>
    __device__ __forceinline__ void apply(const Tile& tile, Seat seat,
                                          TileSums<Tiling>& sums) const {
      x.apply(tile, seat, sums, [&](float sum, float row, int col) {
        return float(quant::bit_cast<Sum>(sum)) * row * w[col];
      });
    }
  };

  struct Feed {
    const RowAndColumnScales& scales;
    const Tile& tile;
    int lane;

    __device__ __forceinline__ void load(int step, Stage& stage,
                                         cutlass::arch::ClusterTransactionBarrier& barrier) const {
      if (step == tile.first_step + tile.steps - 1) {
        scales.w_dtype == DType::kFloat32 ? copy_columns(stage) : widen_columns(stage);
        scales.copy_rows(tile, lane, stage.x);
      }
      arrive_when_copied(barrier);
    }

    __device__ __forceinline__ void copy_columns(Stage& stage) const {
      GD_KEEP_LOOP
      for (int col = lane; col < Tiling::kCols; col += 32) {
        const void* from = scales.template of_col<1>(tile, col);
        copy_scale(stage.w[col], scales.w ? from : &kMissingScale);
      }
    }

    // Four loads share each wait.
    __device__ __forceinline__ void widen_columns(Stage& stage) const {
      constexpr int kAtOnce = lesser(Tiling::kCols / 32, 4);
      GD_KEEP_LOOP
      for (int col = lane; col < Tiling::kCols; col += 32 * kAtOnce) {
        uint16_t bits[kAtOnce];
        GD_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          bits[i] =
              *reinterpret_cast<const uint16_t*>(scales.template of_col<1>(tile, col + 32 * i));
        }
        GD_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          stage.w[col + 32 * i] = quant::scale_from(bits[i], scales.w_dtype);
        }
      }
    }
  };
};

}  // namespace gemm_dispatch::hopper
