// What a tile's columns mean. A consumer thread holds two columns of each slab, 8 apart, and a
// policy makes one output or two of them, in place.
#pragma once

#include "hopper/operands.cuh"
#include "hopper/result_type.cuh"
#include "moe/gate.h"
#include "quant/formats.h"

namespace gemm_dispatch::hopper {

// Calls `visit` with the two columns of each row of some units, which lie as in Sums.
template <class Visit>
__device__ __forceinline__ void for_each_row(float* sums, int units, Visit visit) {
  GD_UNROLL
  for (int row = 0; row < 2 * units; ++row) {
    float* near = sums + row / 2 * kSumsPerUnit + row % 2;
    visit(near[0], near[2]);
  }
}

struct PlainColumns {
  static constexpr int kOutputs = 2;
  static constexpr bool kRegrouped = false, kActivates = false;

  // The row of the weights that a column multiplies by.
  GD_HOST_DEVICE int source(int col) const { return col; }

  // A few units at a time: a branch round a whole tile's sums would spill some.
  __device__ __forceinline__ void activate(float*, int) const {}
};

// For int8 weights stored [K, N], whose transposition gives a thread two neighbouring columns.
struct NeighbouringColumns : PlainColumns {
  GD_HOST_DEVICE int source(int col) const { return col / 16 * 16 + col % 8 * 2 + col / 8 % 2; }
};

struct Relu2Columns : PlainColumns {
  static constexpr bool kActivates = true;

  Relu2Columns(moe::Activation, int) {}

  __device__ __forceinline__ void activate(float* sums, int units) const {
    for_each_row(sums, units, [](float& near, float& far) {
      near = moe::relu_squared(near), far = moe::relu_squared(far);
    });
  }
};

// A thread's first column is a gate, and its second that gate's up.
struct GateColumns : PlainColumns {
  static constexpr int kOutputs = 1;
  static constexpr bool kActivates = true;

  moe::Gate gate;

  GateColumns(moe::Activation activation, int) : gate(activation) {}

  __device__ __forceinline__ void activate(float* sums, int units) const {
    gate.with_formula([&](auto formula) {
      for_each_row(sums, units, [&](float& near, float far) { near = formula(near, far); });
    });
  }
};

// 8 gates, then their 8 ups, wherever they lie, so that the weights need no repacking. TMA fetches
// them so from weights stored [N, K].
struct RegroupedGateColumns : GateColumns {
  static constexpr bool kRegrouped = true;

  int gate_step, up_offset;  // in rows of the weights

  RegroupedGateColumns(moe::Activation activation, int n)
      : GateColumns(activation, n),
        gate_step(activation.gating == moe::Gating::kInterleaved ? 2 : 1),
        up_offset(gate_step == 2 ? 1 : n / 2) {}

  GD_HOST_DEVICE int source(int col) const {
    return (col / 16 * 8 + col % 8) * gate_step + col / 8 % 2 * up_offset;
  }
};

// For weights stored [K, N] with gate and up interleaved, which TMA cannot part. They land in
// neighbouring quads, and two shuffles give quad q the warp's q-th pair.
struct InterleavedGateColumns : GateColumns {
  using GateColumns::GateColumns;

  __device__ __forceinline__ void activate(float* sums, int units) const {
    const int quad = threadIdx.x % 32 / 4, gate_lane = 2 * quad % 8 * 4 + threadIdx.x % 4;
    const bool holds_up = quad % 2, wants_far = quad >= 4;
    gate.with_formula([&](auto formula) {
      for_each_row(sums, units, [&](float& near, float far) {
        const float a = __shfl_sync(~0u, holds_up ? far : near, gate_lane + 4 * wants_far);
        const float b = __shfl_sync(~0u, holds_up ? near : far, gate_lane + 4 * !wants_far);
        near = formula(wants_far ? b : a, wants_far ? a : b);
      });
    });
  }
};

// For a wide tile, and gate and up in halves: a block of gates, and then their ups.
struct BlockGateColumns : GateColumns {
  static constexpr int kBlock = quant::kFp8Block;

  int up_offset;

  BlockGateColumns(moe::Activation activation, int n)
      : GateColumns(activation, n), up_offset(n / 2) {}

  GD_HOST_DEVICE int source(int col) const {
    return col / (2 * kBlock) * kBlock + col % kBlock + col / kBlock % 2 * up_offset;
  }

  template <int kCount>
  __device__ __forceinline__ void activate(float (&gates)[kCount],
                                           const float (&ups)[kCount]) const {
    gate.with_formula([&](auto formula) {
      GD_UNROLL
      for (int i = 0; i < kCount; ++i) gates[i] = formula(gates[i], ups[i]);
    });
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
        n_(shape.n),
        type_(shape) {}

  template <class Columns>
  __device__ __forceinline__ Terms fetch(const Tile& tile, Seat seat,
                                         const Columns& columns) const {
    Terms terms{};
    if (!values_ || tile.is_tail) return terms;
    GD_UNROLL
    for (int i = 0; i < 2 * Tiling::kSlabs; ++i) {
      const int col = tile.first_col + seat.col<Tiling>(i / 2, i % 2);
      if (col >= n_) continue;
      terms.at[i / 2][i % 2] = at(tile.group, columns.source(col));
    }
    return terms;
  }

  // To `count` of the units from `first` on.
  __device__ __forceinline__ void add(const Terms& terms, TileSums<Tiling>& sums, int first = 0,
                                      int count = Tiling::kUnits) const {
    if (!values_) return;
    GD_UNROLL
    for (int unit = first; unit < lesser(first + count, Tiling::kUnits); ++unit) {
      GD_UNROLL
      for (int i = 0; i < Tiling::kSlabs * kSumsPerUnit; ++i) {
        const int slab = i / kSumsPerUnit, j = i % kSumsPerUnit;
        sums.unit(slab, unit)[j] += terms.at[slab][j / 2];
      }
    }
  }

  // In a wide tile a thread has too many columns to fetch them beforehand.
  template <class Sums, class Columns>
  __device__ __forceinline__ void add_wide(const Tile& tile, Seat seat, const Columns& columns,
                                           Sums& sums) const {
    constexpr int kHalf = Tiling::kCols / 2;
    if (!values_ || tile.is_tail) return;
    GD_UNROLL
    for (int first = 0; first < Tiling::kCols; first += 32) {  // a lane loads one of these
      const int col = columns.source(lesser(tile.first_col + first + seat.lane, n_ - 1));
      const float own = at(tile.group, col);
      int i = 0;
      for_each_row(sums.unit(first / kHalf, first % kHalf / 8), 4, [&](float& near, float& far) {
        const float term = __shfl_sync(~0u, own, i / 2 * 8 + seat.lane % 4 * 2 + i % 2);
        near += term, far += term, ++i;
      });
    }
  }

 private:
  __device__ __forceinline__ float at(int group, int col) const {
    const T value = values_[strides_.at(group, 0, col)];
    return type_.widened(value);
  }

  const T* values_;
  Strides strides_;
  int n_;
  ResultType<T> type_;
};

}  // namespace gemm_dispatch::hopper
