// A strip is one warp's share of the output: a few rows by a few columns. Its weights go from
// memory straight into mma.sync's 16-row operand, and its rows of x into the 8-wide one.
//
// An mma does not care in which order it meets k, as long as both operands agree. So a lane takes
// whatever consecutive k one 16-byte load brings, and nothing passes through shared memory.
//
// A strip walks K in steps of kStep. A step has two halves, so that a kernel can wait between them:
//
//   const auto weights = strip.fetch(k, next_k);  // starts loading the weights and their scales
//   strip.accumulate(weights, k);                 // loads x, and multiplies
#pragma once

#include "gemv/instructions.cuh"
#include "quant/formats.h"

namespace gemm_dispatch::gemv {

// The rows of x that a strip multiplies.
struct Rows {
  int group, first, count;
};

// One of the output's columns. With a negative group, or past N, it is zeros and is never read.
struct Column {
  int group, index;
};

// What the strips for weights stored [N, K] share. A quad has two columns, a low and a high one,
// which may lie anywhere, and a load brings it 64 consecutive bytes of one.
//
// Guarding the loads is a seventh of a 4-bit step. An unguarded strip must be given columns
// that all exist, and a K of whole loads. Past K it repeats a load, which must count for nothing.
// One that `kIsHalved` takes 8-bit rows that are whole and aligned only in halves of a load.
//
// In bf12 a load is three vectors, and two lanes share a bale. Each multiplies the first or the
// last four of every eight k.
template <class XElement, int kWeightBits, int kLoadsPerStep, bool kIsGuarded = true,
          bool kIsHalved = false>
class RowMajorStrip {
 protected:
  static constexpr int kLoads = kLoadsPerStep;
  static constexpr bool kHasBales = kWeightBits == quant::value_bits(Format::kBf12);
  static constexpr int kVectors = kHasBales ? quant::kPlanes : 1;  // of a load
  static constexpr int kLaneDepth = 8 * kVectors * sizeof(Vector) / kWeightBits;
  static constexpr int kLoadDepth = 4 * kLaneDepth;
  static_assert(!kHasBales || (kIsGuarded && kLoads == 1));
  static constexpr int kXDepth = sizeof(Vector) / sizeof(XElement), kXLoads = kLaneDepth / kXDepth;

 public:
  using X = XElement;
  using Sum = std::conditional_t<std::is_same_v<X, int8_t>, int, float>;
  static constexpr int kRows = 8, kCols = 16, kStep = kLoads * kLoadDepth;
  static constexpr bool kNeedsRowScales = false;  // see row_scales.cuh

  __device__ __forceinline__ RowMajorStrip(const GemmShape& shape, const GemmOperands& operands,
                                           Rows rows, Column low, Column high)
      : shape_(&shape), row_count_(rows.count) {
    using W = std::conditional_t<kWeightBits == 16, uint16_t, uint8_t>;
    x_ = opaque(static_cast<const X*>(operands.x) + shape.x.at(rows.group, rows.first + quad(), 0) +
                lane_k());
    GD_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Column column = side == 0 ? low : high;
      const W* start =
          static_cast<const W*>(operands.w) + shape.w.at(column.group, column.index, 0);
      w_[side] = opaque(reinterpret_cast<const Vector*>(start) + lane_in_quad());
      exists_[side] = !kIsGuarded || (column.group >= 0 && column.index < shape.n);
    }
  }

  // The first lane of a quad has its low and high columns' sums for rows 0 and 1.
  __device__ __forceinline__ Sum low_sum(int row) const { return sum_[row]; }
  __device__ __forceinline__ Sum high_sum(int row) const { return sum_[2 + row]; }

  // Has L2 start on a step of two loads: a lane takes one 32-byte sector of each column.
  __device__ __forceinline__ void prefetch(int first_k) const {
    static_assert(kVectors == 1);
    GD_UNROLL
    for (int side = 0; side < 2; ++side) {
      prefetch_to_l2(w_[side] + unsigned(first_k) / kLaneDepth + lane_in_quad(),
                     exists_[side] && in_k(first_k, lane_in_quad() * kLaneDepth));
    }
  }

  // Before its sums are read.
  __device__ __forceinline__ void finish() {}

  __device__ __forceinline__ void write(Sum (&strip)[kRows][kCols]) const {
    GD_UNROLL
    for (int i = 0; i < 4; ++i) strip[2 * lane_in_quad() + i % 2][quad() + i / 2 * 8] = sum_[i];
  }

 protected:
  struct Values {
    Vector at[kLoads * kVectors][2];  // low, high
  };
  struct Inputs {
    Vector at[kLoads][kXLoads];
  };

  // Whether the k this far into the lane's share of a step exists.
  __device__ __forceinline__ bool in_k(int first_k, int ahead) const {
    return ahead < shape_->k - first_k - lane_k();
  }

  __device__ __forceinline__ bool has_row() const { return quad() < row_count_; }

  __device__ __forceinline__ Values fetch_values(int first_k, int next_k) const {
    Values values;
    GD_UNROLL
    for (int v = 0; v < kLoads * kVectors; ++v) {
      const int i = v / kVectors, bale = (4 * v + lane_in_quad()) / (2 * kVectors);
      const bool is_in_k =
          kHasBales ? bale * quant::kBale < shape_->k - first_k : in_k(first_k, i * kLoadDepth);
      GD_UNROLL
      for (int side = 0; side < 2; ++side) {
        const Vector* at =
            w_[side] + start_of(first_k, i, kLaneDepth) * kVectors + v % kVectors * 4;
        values.at[v][side] = kIsHalved ? halves(at, exists_[side], first_k, i)
                                       : stream_in(at, !kIsGuarded || (exists_[side] && is_in_k));
      }
    }
    if constexpr (kLoads == 2) prefetch(next_k);  // so short a step keeps too few bytes in flight
    return values;
  }

  __device__ __forceinline__ Inputs fetch_inputs(int first_k) const {
    Inputs inputs;
    GD_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      GD_UNROLL
      for (int j = 0; j < kXLoads; ++j) {
        const X* at = x_ + start_of(first_k, i, 1) + j * kXDepth;
        const bool is_in_k = in_k(first_k, i * kLoadDepth + j * kXDepth);
        if constexpr (kHasBales) {
          inputs.at[i][j] = load_halves<quant::kPack * sizeof(X)>(
              at, has_row() && is_in_k, has_row() && in_k(first_k, j * kXDepth + quant::kPack));
        } else {
          inputs.at[i][j] = kIsHalved    ? halves(at, has_row(), first_k, i)
                            : kIsGuarded ? load(at, has_row() && is_in_k)
                                         : load_or_garbage(at, has_row());
        }
      }
    }
    return inputs;
  }

  const GemmShape* shape_;
  bool exists_[2];
  Sum sum_[4] = {};

 private:
  // Where a lane's share of a load starts.
  __device__ __forceinline__ static int lane_k() {
    const int lane = lane_in_quad();
    return kHasBales ? lane / 2 * quant::kBale + lane % 2 * 4 : lane * kLaneDepth;
  }

  __device__ __forceinline__ Vector halves(const void* at, bool exists, int first_k,
                                           int load) const {
    return load_halves(at, exists && in_k(first_k, load * kLoadDepth),
                       exists && in_k(first_k, load * kLoadDepth + kLaneDepth / 2));
  }

  // From the lane's first load of all to one of a step's, in units of so many k.
  __device__ __forceinline__ int64_t start_of(unsigned first_k, int load, int unit) const {
    if constexpr (kIsGuarded) return int64_t(first_k / unit) + load * kLoadDepth / unit;
    const unsigned last_k = shape_->k - (lane_in_quad() + 1) * kLaneDepth;
    return min(first_k + load * kLoadDepth, last_k) / unit;
  }

  int row_count_;
  const X* x_;
  const Vector* w_[2];
};

// x and weights of one type that tensor cores take as it is: __half, __nv_bfloat16 or int8_t.
template <class T>
class PlainStrip : public RowMajorStrip<T, 8 * sizeof(T), 4> {
  using Base = RowMajorStrip<T, 8 * sizeof(T), 4>;

 public:
  using Base::Base;
  using Weights = typename Base::Values;
  static constexpr int kResidentWarps = 24;

  __device__ __forceinline__ Weights fetch(int first_k, int next_k) const {
    return this->fetch_values(first_k, next_k);
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, int first_k) {
    const auto x = this->fetch_inputs(first_k);
    GD_UNROLL
    for (int i = 0; i < Base::kLoads; ++i) {
      const uint32_t *low = weights.at[i][0].word, *high = weights.at[i][1].word;
      GD_UNROLL
      for (int p = 0; p < 4; p += 2)
        mma_sync<T>(this->sum_, {low[p], high[p], low[p + 1], high[p + 1]}, x.at[i][0].word + p);
    }
  }
};

// 16-bit weights stored [K, N]. A lane reads 8 x 8 patches, and transposes them in registers.
template <class T>
class ColumnMajorStrip {
  static constexpr int kSide = 8, kPatches = 2;

 public:
  using Sum = float;
  static constexpr int kRows = 8, kCols = 8 * kSide, kStep = kPatches * 4 * kSide;
  static constexpr int kResidentWarps = 16;

  struct Weights {
    Vector at[kPatches][kSide];
  };

  __device__ __forceinline__ ColumnMajorStrip(const GemmShape& shape, const GemmOperands& operands,
                                              Rows rows, int first_col)
      : shape_(shape),
        x_(static_cast<const T*>(operands.x) + shape.x.at(rows.group, rows.first + quad(), 0)),
        w_(static_cast<const T*>(operands.w) + shape.w.at(rows.group, first_col, 0) +
           quad() * kSide),
        has_row_(quad() < rows.count),
        has_cols_(quad() * kSide < shape.n - first_col) {}

  __device__ __forceinline__ Weights fetch(int first_k, int) const {
    Weights weights;
    GD_UNROLL
    for (int patch = 0; patch < kPatches; ++patch) {
      const int k = k_of(first_k, patch);
      const T* w_at = w_ + k * shape_.w.col;
      GD_UNROLL
      for (int i = 0; i < kSide; ++i, w_at += shape_.w.col) {
        weights.at[patch][i] = stream_in(w_at, k < shape_.k && has_cols_);
      }
    }
    return weights;
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, int first_k) {
    Vector x[kPatches];
    GD_UNROLL
    for (int patch = 0; patch < kPatches; ++patch) {
      const int k = k_of(first_k, patch);
      x[patch] = load(x_ + k, k < shape_.k && has_row_);
    }
    GD_UNROLL
    for (int patch = 0; patch < kPatches; ++patch) multiply(weights.at[patch], x[patch]);
  }

  __device__ __forceinline__ void finish() {}

  __device__ __forceinline__ void write(float (&strip)[kRows][kCols]) const {
    GD_UNROLL
    for (int p = 0; p < 4; ++p) {
      GD_UNROLL
      for (int i = 0; i < 4; ++i) {
        strip[2 * lane_in_quad() + i % 2][quad() * kSide + 2 * p + i / 2] = sum_[p][i];
      }
    }
  }

 private:
  __device__ __forceinline__ static int k_of(int first_k, int patch) {
    return first_k + (patch * 4 + lane_in_quad()) * kSide;
  }

  __device__ __forceinline__ void multiply(const Vector (&w)[kSide], const Vector& x) {
    GD_UNROLL
    for (int i = 0; i < kSide; i += 4) {
      GD_UNROLL
      for (int p = 0; p < 4; ++p) {
        const auto even = [&](int j) {
          return __byte_perm(w[j].word[p], w[j + 1].word[p], 0x5410);
        };
        const auto odd = [&](int j) { return __byte_perm(w[j].word[p], w[j + 1].word[p], 0x7632); };
        mma_sync<T>(sum_[p], {even(i), odd(i), even(i + 2), odd(i + 2)}, x.word + i / 2);
      }
    }
  }

  const GemmShape& shape_;
  const T *x_, *w_;
  bool has_row_, has_cols_;
  float sum_[4][4] = {};  // by pair of columns
};

// Both halves of a step.
template <class Strip>
__device__ __forceinline__ void take_step(Strip& strip, int k, int next_k) {
  strip.accumulate(strip.fetch(k, next_k), k);
}

// The strip of consecutive columns of the rows' own group.
template <class Strip>
__device__ __forceinline__ Strip strip_at(const GemmShape& shape, const GemmOperands& operands,
                                          Rows rows, int first_col) {
  if constexpr (std::is_constructible_v<Strip, GemmShape, GemmOperands, Rows, int>) {
    return {shape, operands, rows, first_col};
  } else {
    const int low = first_col + quad();
    return {shape, operands, rows, {rows.group, low}, {rows.group, low + 8}};
  }
}

}  // namespace gemm_dispatch::gemv
