// Brings the 8-bit formats' scales into the stages. A tile's rows start anywhere and may be
// gathered, which TMA cannot follow, so the loader's warp copies them a float to a lane.
#pragma once

#include "hopper/operands.cuh"

namespace gemm_dispatch::hopper {

// A scale for each row of a tile, placed so that one load gives a thread its rows of two units.
template <class Tiling>
struct RowScales {
  float4 quads[ceil_div(Tiling::kRows, 16)][4];

  __device__ __forceinline__ float& of_row(unsigned row) {
    return (&quads[row / 16][row % 8 / 2].x)[row / 8 % 2 * 2 + row % 2];
  }

  __device__ __forceinline__ float2 of_unit(int unit, Seat seat) const {
    const float4 both = quads[unit / 2][seat.lane % 4];
    return unit % 2 ? float2{both.z, both.w} : float2{both.x, both.y};
  }
};

static __device__ const float kMissingScale = 1;

template <class Tiling, class Columns>
class FloatScales {
 public:
  static constexpr int kLanes = 32;

  FloatScales(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : x_(operands.x_scales),
        w_(static_cast<const float*>(operands.w_scales)),
        row_tokens_(operands.routing.row_tokens),
        x_strides_(shape.x_quantization.scales),
        w_strides_(shape.w_quantization.scales),
        columns_(columns),
        n_(shape.n) {}

  __device__ __forceinline__ void prefetch_descriptors() const {}

 protected:
  // Past the end of K both write zeros: stale bits could be a NaN.
  __device__ __forceinline__ void copy_rows(const Tile& tile, int block, bool in_k, int lane,
                                            RowScales<Tiling>& to) const {
    const float* from = x_ ? x_ + x_strides_.at(tile.batch, 0, in_k ? block : 0) : &kMissingScale;
    constexpr int kPasses = lesser(ceil_div(Tiling::kRows, kLanes), 4);
    GD_KEEP_LOOP
    for (int first = lane; first < tile.rows; first += kPasses * kLanes) {
      int sources[kPasses];
      GD_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = tile.first_row + lesser(first + pass * kLanes, tile.rows - 1);
        sources[pass] = Columns::kRegrouped ? row_tokens_[row] : row;
      }
      GD_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = first + pass * kLanes;
        if (row < tile.rows) copy(to.of_row(row), from + sources[pass] * x_strides_.row, in_k);
      }
      if constexpr (kPasses * kLanes >= Tiling::kRows) break;
    }
  }

  template <int kBlockRows>
  __device__ __forceinline__ void copy_col(const Tile& tile, int col, int block, bool in_k,
                                           float& to) const {
    const bool exists = in_k && tile.first_col + col < n_;
    const int row = columns_.source(tile.first_col + col) / kBlockRows;
    copy(to, w_ ? w_ + (exists ? w_strides_.at(tile.group, row, block) : 0) : &kMissingScale,
         exists);
  }

  __device__ __forceinline__ static void arrive_when_copied(
      cutlass::arch::ClusterTransactionBarrier& barrier) {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&barrier));
  }

 private:
  __device__ __forceinline__ static void copy(float& to, const float* from, bool exists) {
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(cute::cast_smem_ptr_to_uint(&to)),
        "l"(from), "r"(exists ? 4 : 0));
  }

  const float *x_, *w_;
  const int* row_tokens_;  // only a gathering GEMM regroups its columns
  Strides x_strides_, w_strides_;
  Columns columns_;
  int n_;
};

}  // namespace gemm_dispatch::hopper
