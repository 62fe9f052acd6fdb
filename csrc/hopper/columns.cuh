// What a tile's columns mean. A consumer thread holds two columns of each slab, 8 apart, and a
// policy makes one output or two of them.
#pragma once

#include "hopper/operands.cuh"
#include "moe/activation.h"

namespace gemm_dispatch::hopper {

struct PlainColumns {
  static constexpr int kOutputs = 2;
  static constexpr bool kRegrouped = false, kActivates = false;

  // The row of the weights that a column multiplies by.
  GD_HOST_DEVICE int source(int col) const { return col; }

  // `unit` is as in Sums, and `row` is 0 or 1.
  __device__ __forceinline__ float output(const float* unit, int output, int row) const {
    return unit[2 * output + row];
  }
};

// For int8 weights stored [K, N], whose transposition gives a thread two neighbouring columns.
struct NeighbouringColumns : PlainColumns {
  GD_HOST_DEVICE int source(int col) const { return col / 16 * 16 + col % 8 * 2 + col / 8 % 2; }
};

struct Relu2Columns : PlainColumns {
  static constexpr bool kActivates = true;

  Relu2Columns(moe::Activation, int) {}

  __device__ __forceinline__ float output(const float* unit, int output, int row) const {
    return moe::relu_squared(unit[2 * output + row]);
  }
};

// For weights stored [N, K]. TMA fetches 8 gate rows, then their 8 up rows, wherever they lie, so
// that a thread's two columns are a gate and its up, and the weights need no repacking.
struct RegroupedGateColumns {
  static constexpr int kOutputs = 1;
  static constexpr bool kRegrouped = true, kActivates = true;

  moe::Gate gate;
  int gate_step, up_offset;  // in rows of the weights

  RegroupedGateColumns(moe::Activation activation, int n)
      : gate(activation),
        gate_step(activation.gating == moe::Gating::kInterleaved ? 2 : 1),
        up_offset(gate_step == 2 ? 1 : n / 2) {}

  GD_HOST_DEVICE int source(int col) const {
    return (col / 16 * 8 + col % 8) * gate_step + col / 8 % 2 * up_offset;
  }

  __device__ __forceinline__ float output(const float* unit, int, int row) const {
    return gate(unit[row], unit[2 + row]);
  }
};

// For weights stored [K, N] with gate and up interleaved, which TMA cannot part. They land in
// neighbouring quads, and two shuffles give quad q the warp's q-th pair.
struct InterleavedGateColumns : PlainColumns {
  static constexpr int kOutputs = 1;
  static constexpr bool kActivates = true;

  moe::Gate gate;

  InterleavedGateColumns(moe::Activation activation, int) : gate(activation) {}

  __device__ __forceinline__ float output(const float* unit, int, int row) const {
    const int quad = threadIdx.x % 32 / 4, gate_lane = 2 * quad % 8 * 4 + threadIdx.x % 4;
    const bool holds_up = quad % 2, wants_far = quad >= 4;
    const float near = unit[row], far = unit[2 + row];
    const float a = __shfl_sync(~0u, holds_up ? far : near, gate_lane + 4 * wants_far);
    const float b = __shfl_sync(~0u, holds_up ? near : far, gate_lane + 4 * !wants_far);
    return gate(wants_far ? b : a, wants_far ? a : b);
  }
};

// A thread fetches its terms before the mainloop, which hides the latency.
template <class T, class Tiling>
class Bias {
 public:
  struct Terms {
    float at[Tiling::kSlabs][2];
  };

  Bias(const GemmShape& shape, const GemmOperands& operands)
      : values_(shape.has_bias ? static_cast<const T*>(operands.bias) : nullptr),
        strides_(shape.bias),
        n_(shape.n) {}

  template <class Columns>
  __device__ __forceinline__ Terms fetch(const Tile& tile, Seat seat,
                                         const Columns& columns) const {
    Terms terms{};
    if (!values_ || tile.is_tail) return terms;
    GD_UNROLL
    for (int i = 0; i < 2 * Tiling::kSlabs; ++i) {
      const int col = tile.first_col + seat.col<Tiling>(i / 2, i % 2);
      if (col >= n_) continue;
      terms.at[i / 2][i % 2] = float(values_[strides_.at(tile.group, 0, columns.source(col))]);
    }
    return terms;
  }

  template <int kUnits>
  __device__ __forceinline__ void add(const Terms& terms, Sums<Tiling, kUnits>& sums) const {
    constexpr int kPerSlab = Sums<Tiling, kUnits>::kPerSlab;
    if (!values_) return;
    GD_UNROLL
    for (int i = 0; i < Tiling::kSlabs * kPerSlab; ++i) {
      sums.at[i / kPerSlab][i % kPerSlab] += terms.at[i / kPerSlab][i / 2 % 2];
    }
  }

 private:
  const T* values_;
  Strides strides_;
  int n_;
};

}  // namespace gemm_dispatch::hopper
