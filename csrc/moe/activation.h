// The activations between a layer's two GEMMs. Plain C++, so that the host tests compile it too.
#pragma once

#include <cmath>

#include "common/gemm.h"

namespace gemm_dispatch::moe {

enum class Function { kSilu, kGelu, kGeluTanh, kRelu2 };

// Where w13 keeps gate and up. Only kRelu2 has no gate.
enum class Gating { kHalves, kInterleaved, kNone };

// A gated one is function(gate) * (up + offset), with gate at most `limit` and up within it.
struct Activation {
  Function function;
  Gating gating;
  double alpha = 1;  // kSilu is gate * sigmoid(alpha * gate)
  float limit = INFINITY, offset = 0;
};

GD_HOST_DEVICE float relu_squared(float x) { return x < 0 ? 0 : x * x; }

// Comparisons rather than fmin and fmax, so that a NaN stays one.
GD_HOST_DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }
GD_HOST_DEVICE float within(float x, float limit) {
  return x < -limit ? -limit : at_most(x, limit);
}

constexpr double kGeluTanhLinear = 1.5957691216, kGeluTanhCubic = 0.0713548163;

// A gated activation to fp32's own precision.
GD_HOST_DEVICE float exact_gate(const Activation& activation, float gate, float up) {
  gate = at_most(gate, activation.limit);
  up = within(up, activation.limit) + activation.offset;
  if (activation.function == Function::kGelu)
    return up * (0.5f * gate * erfcf(gate * -0.70710678f));
  const float slope = activation.function == Function::kGeluTanh
                          ? float(kGeluTanhLinear) + float(kGeluTanhCubic) * gate * gate
                          : float(activation.alpha);
  return up * (gate / (1 + expf(-gate * slope)));
}

// Every gated activation is (up + offset) * gate * sigmoid(an odd polynomial of gate). A GEMM's
// epilogue has a copy of this for every sum it holds, so one formula with coefficients, and no
// branch, keeps the kernels few and small.
class Gate {
 public:
  explicit Gate(const Activation& activation)
      : limit_(activation.limit), offset_(activation.offset) {
    if (activation.function == Function::kSilu) set({activation.alpha});
    if (activation.function == Function::kGeluTanh) set({kGeluTanhLinear, kGeluTanhCubic});
    // Fitted to the normal distribution's logit: within 1e-5 of the erf form everywhere.
    if (activation.function == Function::kGelu)
      set({1.59547986, 0.07327743, -0.000421408252, -3.16723067e-05, 7.06329104e-07});
  }

  GD_HOST_DEVICE float operator()(float gate, float up) const {
    gate = at_most(gate, limit_);
    up = within(up, limit_);
    const float square = fminf(gate * gate, kSaturated);
    float slope = terms_[kTerms - 1];
    GD_UNROLL
    for (int i = kTerms - 2; i >= 0; --i) slope = slope * square + terms_[i];
#ifdef __CUDA_ARCH__
    return (up + offset_) * __fdividef(gate, 1 + exp2f(gate * slope));
#else
    return (up + offset_) * (gate / (1 + exp2f(gate * slope)));
#endif
  }

 private:
  static constexpr int kTerms = 5;
  static constexpr float kSaturated = 49;  // past here both GELUs are 0 or x to fp32's precision

  // Scaled, so that the exponential is the hardware's own exp2.
  void set(const double (&terms)[kTerms]) {
    for (int i = 0; i < kTerms; ++i) terms_[i] = float(-terms[i] / std::log(2.0));
  }

  float terms_[kTerms] = {}, limit_, offset_;
};

}  // namespace gemm_dispatch::moe
