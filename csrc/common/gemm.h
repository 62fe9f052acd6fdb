// The one problem that every GEMM kernel solves:
//
//   out[g][m][n] = sum over k of x[g][m][k] * w[g][n][k]  +  bias[g][n]
//
// Plain C++, so that the host tests compile it too.
#pragma once

#include <cstdint>

#ifdef __ILUVATAR__
#include <cuda_runtime.h>  // gives host files the qualifiers below
#endif

#if defined(__CUDACC__) || defined(__ILUVATAR__)
#define GD_HOST_DEVICE __host__ __device__ __forceinline__
#define GD_UNROLL _Pragma("unroll")
#define GD_KEEP_LOOP _Pragma("unroll 1")
#else
#define GD_HOST_DEVICE inline
#define GD_UNROLL
#define GD_KEEP_LOOP
#endif

namespace gemm_dispatch {

// kInt32 is only ever the result of int8 operands that have no scales, and kE8m0 only a scale
// of one byte.
enum class DType { kFloat16, kBFloat16, kFloat32, kInt32, kE8m0 };

GD_HOST_DEVICE constexpr int size_of(DType dtype) {
  return dtype == DType::kE8m0 ? 1 : dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 4;
}

// How x or w is stored: see quant/formats.h, which counts on the packed formats coming last, the
// 4-bit ones after the rest, and names the last of all.
enum class Format {
  kPlain,
  kFp8Block,
  kFp8,
  kInt8,
  kBf12,
  kInt4,
  kInt4Zp,
  kMxfp4,
  kNvfp4,
  kInt4Fp8,
  kMxfp4Fp8
};

// How rows are dealt to groups.
enum class Grouping {
  kUniform,  // every group has `rows` rows, a group stride apart
  kCounts,   // `rows` rows in all, back to back; counts[g] of them are group g's
  kOffsets,  // the same, but counts[g] is where group g ends
  kMasked,   // laid out as kUniform, but only the first counts[g] rows of group g are wanted
};

// In elements. A ragged x or out has a group stride of 0, and a bias a row stride of 0.
struct Strides {
  int64_t group, row, col;

  GD_HOST_DEVICE int64_t at(int64_t g, int64_t r, int64_t c) const {
    return g * group + r * row + c * col;
  }

  Strides times(int64_t factor) const { return {group * factor, row * factor, col * factor}; }
};

// The group size of a row that has one scale. Its scales then have a column stride of 0.
constexpr int kWholeRow = 1 << 30;

// A quantised operand's own strides count bytes. Its scales are [group, block of rows, block of k],
// and so is any third part.
struct Quantization {
  Format format = Format::kPlain;
  int group_size = kWholeRow;  // how many k share a scale: a power of two
  Strides scales = {}, extra = {};
  DType scales_dtype = DType::kFloat32;
  bool has_power_scales = false;  // whether activations that are quantised for it get those
};

// What is known when a call is planned. `rows` and `n` are positive; `k` may be 0, and so may
// `groups` when the rows are ragged.
struct GemmShape {
  int device;
  DType dtype;  // of out, the bias, and whichever of x and w is plain
  int groups, rows, n, k;
  Strides x, w, out, bias;
  bool has_bias;
  int alignment;  // bytes, at most 16, that divide the addresses and outer strides of x, w and out
  Grouping grouping;
  bool counts_are_int64;
  int64_t counts_stride;
  Quantization x_quantization = {}, w_quantization = {};
  bool streams_weights = false;     // each is read about once, and L2 is better left to x and out
  bool has_settled_counts = false;  // they were complete before the previous kernel admitted this
  bool zeroes_tail = true;          // the rows of out that no group has
  int spared_percent = 0;  // of the multiprocessors, for a combine that trails: see hopper/panels.h

  bool is_trailed() const { return spared_percent > 0; }

  // How many matrices x and out each are.
  int batches() const { return is_ragged() ? 1 : groups; }

  GD_HOST_DEVICE bool is_ragged() const {
    return grouping == Grouping::kCounts || grouping == Grouping::kOffsets;
  }
};

// For the kernels of an expert layer: see moe/choices.h and moe/steps.h.
struct RoutingOperands {
  const int* row_tokens;
  const float* row_weights;  // may be null; see hopper/row_weights.cuh
  const void* ids;
  const void* weights;
  const void* map;
};

// What changes from call to call.
struct GemmOperands {
  const void* x;
  const void* w;
  const void* bias;
  const void* counts;
  void* out;
  void* scratch;
  const float* x_scales = nullptr;  // int8 may leave either out, which stands for ones
  const void* w_scales = nullptr;
  const void* w_extra = nullptr;  // zero points or global scales
  float* out_scales = nullptr;    // of a first GEMM's fp8 activations
  float* squares = nullptr;       // the pre-norm GEMM's
  unsigned* progress = nullptr;   // of one that is trailed
  RoutingOperands routing = {};
};

// For a >= 0, without the overflow of (a + b - 1) / b.
template <class Int>
GD_HOST_DEVICE constexpr Int ceil_div(Int a, Int b) {
  return a == 0 ? 0 : (a - 1) / b + 1;
}

template <class Int>
GD_HOST_DEVICE constexpr Int lesser(Int a, Int b) {
  return a < b ? a : b;
}

template <class Int>
GD_HOST_DEVICE constexpr Int greater(Int a, Int b) {
  return a < b ? b : a;
}

// Divides non-negative ints by a fixed positive one, with a multiplication. A GPU has no divider.
class Divisor {
 public:
  explicit Divisor(int value) : value_(value) {
    while ((int64_t(1) << (shift_ - 31)) < value) ++shift_;
    multiplier_ = uint32_t(((uint64_t(1) << shift_) + value - 1) / value);
  }

  GD_HOST_DEVICE operator int() const { return value_; }
  GD_HOST_DEVICE friend int operator/(int dividend, const Divisor& divisor) {
    return int(uint64_t(uint32_t(dividend)) * divisor.multiplier_ >> divisor.shift_);
  }

 private:
  int value_, shift_ = 31;
  uint32_t multiplier_;
};

}  // namespace gemm_dispatch
