// Adds the bias, rounds, and hands the tile to TMA a few rows at a time. The consumer is on its
// next tile while the last of them drain.
#pragma once

#include <cutlass/numeric_conversion.h>

#include <cute/arch/copy_sm90.hpp>

#include "hopper/operands.cuh"
#include "hopper/tensor_map.h"

namespace gemm_dispatch::hopper {

template <class T, class Tiling>
class StoreEpilogue {
  static constexpr int kBoxRows = Tiling::kStoreRows;

 public:
  // One consumer's.
  struct alignas(1024) Storage {
    T buffers[Tiling::kStoreBuffers][kBoxRows][kSlab];
  };

  // What a thread carries from tile to tile.
  struct State {
    int buffer = 0;
    float bias[Tiling::kSlabs][2];
  };

  // A copy must stop at the end of its group, but TMA only clips at the end of a dimension. So rows
  // get two dimensions with the same stride: a window as high as the box, and the row at which the
  // window ends. Starting the box `kBoxRows - n` rows into the window writes exactly n rows.
  StoreEpilogue(const GemmShape& shape, const GemmOperands& operands)
      : out_(tensor_map(static_cast<T*>(operands.out) - kBoxRows * shape.out.row,
                        {{shape.n, 1, kSlab},
                         {kBoxRows, shape.out.row, kBoxRows},
                         {shape.rows + 1, shape.out.row, 1},
                         {shape.grouping == Grouping::kUniform ? shape.groups : 1, shape.out.group, 1}})),
        bias_(shape.has_bias ? static_cast<const T*>(operands.bias) : nullptr),
        bias_strides_(shape.bias),
        n_(shape.n) {}

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&out_);
  }

  // Runs before the mainloop, which hides its latency.
  __device__ __forceinline__ void begin(const Tile& tile, Seat seat, State& state) const {
    GD_UNROLL
    for (int i = 0; i < 2 * Tiling::kSlabs; ++i) {
      const int col = slab_col(tile, seat, i / 2) + seat.warp * 16 + i % 2 * 8 + seat.lane / 4;
      const bool has_bias = bias_ && !tile.is_tail && col < n_;
      state.bias[i / 2][i % 2] = has_bias ? float(bias_[bias_strides_.at(tile.group, 0, col)]) : 0.f;
    }
  }

  template <int kUnits>
  __device__ __forceinline__ void finish(const Tile tile, Seat seat, State& state,
                                         Sums<Tiling, kUnits>& sums, Storage& storage) const {
    const bool issues = seat.thread() == 0;
    GD_UNROLL
    for (int top = 0; top < kUnits * kRowUnit; top += kBoxRows) {
      const int rows = lesser(tile.rows - top, kBoxRows);
      GD_UNROLL
      for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
        auto& buffer = storage.buffers[state.buffer];
        state.buffer = state.buffer + 1 == Tiling::kStoreBuffers ? 0 : state.buffer + 1;

        if (issues) cute::tma_store_wait<Tiling::kStoreBuffers - 1>();
        sync_consumer(seat);
        GD_UNROLL
        for (int row = 0; row < lesser(kBoxRows, kUnits * kRowUnit - top); row += 2 * kRowUnit) {
          const int unit = (top + row) / kRowUnit, next = lesser(unit + 1, kUnits - 1);
          write_two_units(sums.unit(slab, unit), sums.unit(slab, next), state.bias[slab], seat, buffer + row);
        }
        cute::tma_store_fence();
        sync_consumer(seat);
        if (issues) {
          cute::SM90_TMA_STORE_4D::copy(&out_, buffer, slab_col(tile, seat, slab), kBoxRows - rows,
                                        tile.first_row + top + rows, tile.batch);
          cute::tma_store_arrive();
        }
      }
    }
  }

  // Shared memory must outlive the copies that read it.
  __device__ __forceinline__ void drain() const { cute::tma_store_wait<0>(); }

 private:
  __device__ __forceinline__ static int slab_col(const Tile& tile, Seat seat, int slab) {
    return tile.first_col + (seat.consumer * Tiling::kSlabs + slab) * kSlab;
  }

  __device__ __forceinline__ static void sync_consumer(Seat seat) {
    cutlass::arch::NamedBarrier::sync(kWarpgroup, uint32_t(seat.consumer));
  }

  // Sums are (column, row) and out is (row, column): stmatrix transposes four 8 x 8 blocks on the
  // way, a warp's 16 columns of 16 rows. Each lane names where one row of one block goes.
  __device__ __forceinline__ static void write_two_units(const float* first, const float* second,
                                                         const float (&bias)[2], Seat seat, T (*rows)[kSlab]) {
    const auto rounded = [&](const float* unit, int col) {
      const float* pair = unit + 2 * col;
      const auto both = cutlass::NumericArrayConverter<T, float, 2>{}({pair[0] + bias[col], pair[1] + bias[col]});
      return reinterpret_cast<const uint32_t&>(both);
    };
    const int row = seat.lane / 16 * 8 + seat.lane % 8;
    const int swizzled = (seat.warp * 2 + seat.lane / 8 % 2) ^ (seat.lane % 8);
    cute::SM90_U16x8_STSM_T::copy(rounded(first, 0), rounded(first, 1), rounded(second, 0), rounded(second, 1),
                                  reinterpret_cast<cute::uint128_t*>(rows[row])[swizzled]);
  }

  CUtensorMap out_;
  const T* bias_;
  Strides bias_strides_;
  int n_;
};

}  // namespace gemm_dispatch::hopper
