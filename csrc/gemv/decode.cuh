// What the kernels of a decode step share. They read the router's ids themselves.
//
// The first admits the second only after its own wait, and writes nothing but activations. So the
// second may read the routing and its first weights before it waits, and memory stays busy while
// the first drains.
#pragma once

#include "common/errors.h"
#include "common/warp.cuh"
#include "gemv/strips.cuh"
#include "moe/choices.h"
#include "moe/gate.h"
#include "quant/widen.cuh"

namespace gemm_dispatch::gemv {

constexpr int kQuads = 8;

struct DecodeParams {
  GemmShape shape;
  GemmOperands operands;
  moe::Choices choices;

  void bind(const GemmOperands& given) {
    operands = given;
    choices = {choices.shape, given.routing.ids, given.routing.weights, given.routing.map};
  }

  // Left as it was loaded: converting it would wait for it.
  template <class T>
  __device__ __forceinline__ T fetch_bias(Column column) const {
    const T* at =
        static_cast<const T*>(operands.bias) + shape.bias.at(column.group, 0, column.index);
    const bool exists = shape.has_bias && column.group >= 0 && column.index < shape.n;
    return quant::bit_cast<T>(uint16_t(load_bits(at, exists)));
  }

  template <class T>
  __device__ __forceinline__ T& out(int token, int slot, int col) const {
    return static_cast<T*>(operands.out)[shape.out.at(token, slot, col)];
  }
};

// A strip of the first GEMM is 8 gates and their ups, or 16 columns that have no gate.
class Activator {
 public:
  Activator(moe::Activation activation, int n)
      : gate_(activation),
        is_gated_(activation.gating != moe::Gating::kNone),
        low_step_(activation.gating == moe::Gating::kInterleaved ? 2 : 1),
        high_offset_(low_step_ == 2 ? 1
                     : is_gated_    ? n / 2
                                    : kQuads) {}

  // What a quad makes of its two columns in the `tile`-th strip, or the first of two such.
  __device__ __forceinline__ int output(int tile, int quad) const {
    return tile * (is_gated_ ? kQuads : 2 * kQuads) + quad;
  }

  __device__ __forceinline__ Column low(int expert, int output) const {
    return {expert, output * low_step_};
  }

  __device__ __forceinline__ Column high(int expert, int output) const {
    return {expert, output * low_step_ + high_offset_};
  }

  __device__ __forceinline__ int outputs(int n) const { return is_gated_ ? n / 2 : n; }

  template <class T>
  __device__ __forceinline__ void write(const DecodeParams& params, int token, int slot, int output,
                                        float low, float high) const {
    params.out<T>(token, slot, output) =
        round_to<T>(is_gated_ ? gate_(low, high) : moe::relu_squared(low));
    if (!is_gated_ && output + kQuads < params.shape.n) {
      params.out<T>(token, slot, output + kQuads) = round_to<T>(moe::relu_squared(high));
    }
  }

 private:
  moe::Gate gate_;
  bool is_gated_;
  int low_step_, high_offset_;
};

// What is not shared memory is L1, which holds x. Two kernels share a multiprocessor only if they
// agree on this.
inline void divide_l1(const void* kernel, int shared_percent) {
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, shared_percent),
      "dividing L1");
}

}  // namespace gemm_dispatch::gemv
