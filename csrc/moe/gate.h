// Computes the activations. Plain C++ off the card, so that the host tests compile it too.
#pragma once

#include "common/gemm.h"
#include "moe/activation.h"

namespace gemm_dispatch::moe {

GD_HOST_DEVICE float relu_squared(float x) { return x < 0 ? 0 : x * x; }

// Unlike fmin and fmax, these keep a NaN.
GD_HOST_DEVICE float at_most(float x, float limit) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return x > limit ? limit : x;
#endif
}

GD_HOST_DEVICE float within(float x, float limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return -at_most(-at_most(x, limit), limit);
#endif
}

// To 11 bits on a card.
GD_HOST_DEVICE float rough_tanh(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

// 1 / (1 + 2^x). Unlike the library's functions it spends nothing on subnormals, which 1 outweighs.
GD_HOST_DEVICE float falling_sigmoid(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  x += 1;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / (1 + exp2f(x));
#endif
}

constexpr double kGeluTanhLinear = 1.5957691216, kGeluTanhCubic = 0.0713548163;

// A gated activation to fp32's own precision.
GD_HOST_DEVICE float exact_gate(const Activation& activation, float gate, float up) {
  const Function function = activation.function;
  const auto clamped = [&](float x, float limit, float sharply) {
    return function == Function::kSitu && limit < INFINITY ? limit * tanhf(x / limit) : sharply;
  };
  up = clamped(up, activation.up_limit, within(up, activation.up_limit)) + activation.offset;
  const float limit = activation.limit, alpha = float(activation.alpha);
  if (function == Function::kSiluThenClamp)
    return up * at_most(gate / (1 + expf(-alpha * gate)), limit);
  if (function == Function::kSitu)
    return up * (clamped(gate, limit, gate) / (1 + expf(-alpha * gate)));
  gate = at_most(gate, limit);
  if (function == Function::kGelu) return up * (0.5f * gate * erfcf(gate * -0.70710678f));
  const float slope = function == Function::kGeluTanh
                          ? float(kGeluTanhLinear) + float(kGeluTanhCubic) * gate * gate
                          : alpha;
  return up * (gate / (1 + expf(-gate * slope)));
}

// Every gated activation is (up + offset) * gate * sigmoid(an odd polynomial of gate), with clamps
// that are sharp or soft. A GEMM's epilogue has a copy of a formula for every sum it holds, and the
// tensor cores wait for it. So there are two: a short one for SiLU, and one for all the others.
class Gate {
 public:
  explicit Gate(const Activation& activation)
      : limit_(activation.limit), up_limit_(activation.up_limit), offset_(activation.offset) {
    is_silu_ =
        activation.function == Function::kSilu || activation.function == Function::kSiluThenClamp;
    set({activation.alpha});
    if (activation.function == Function::kSiluThenClamp) clamp_after(activation.alpha);
    if (activation.function == Function::kSitu) soften();
    if (activation.function == Function::kGeluTanh) set({kGeluTanhLinear, kGeluTanhCubic});
    // Fitted to the normal distribution's logit: within 1e-5 of the erf form everywhere.
    if (activation.function == Function::kGelu)
      set({1.59547986, 0.07327743, -0.000421408252, -3.16723067e-05, 7.06329104e-07});
  }

  // Calls `use` with a function of gate and up.
  template <class Use>
  GD_HOST_DEVICE void with_formula(Use use) const {
    if (is_silu_) {
      use([&](float gate, float up) { return silu(gate, up); });
    } else {
      use([&](float gate, float up) { return any(gate, up); });
    }
  }

  GD_HOST_DEVICE float operator()(float gate, float up) const {
    return is_silu_ ? silu(gate, up) : any(gate, up);
  }

 private:
  static constexpr int kTerms = 5;
  static constexpr float kSaturated = 49;  // past here both GELUs are 0 or x to fp32's precision

  GD_HOST_DEVICE float silu(float gate, float up) const {
    gate = at_most(gate, limit_);
    return (within(up, up_limit_) + offset_) * (gate * falling_sigmoid(gate * terms_[0]));
  }

  GD_HOST_DEVICE float any(float gate, float up) const {
    gate = at_most(gate, limit_), up = within(up, up_limit_);
    const float square = fminf(gate * gate, kSaturated);
    float slope = terms_[kTerms - 1];
    GD_UNROLL
    for (int i = kTerms - 2; i >= 0; --i) slope = slope * square + terms_[i];
    const float sigmoid = falling_sigmoid(gate * slope);
    if (is_soft_) gate = rough_tanh(gate * per_limit_), up = rough_tanh(up * per_up_limit_);
    return (up * gain_ + offset_) * (gate * sigmoid);
  }

  // Scaled, so that the exponential is the hardware's own exp2.
  void set(const double (&terms)[kTerms]) {
    for (int i = 0; i < kTerms; ++i) terms_[i] = float(-terms[i] / std::log(2.0));
  }

  // silu rises wherever it is positive, so to clamp it is to clamp the gate where it gets there.
  void clamp_after(double alpha) {
    if (std::isinf(limit_)) return;
    double low = limit_, high = 2 * low;
    for (int i = 0; i < 32; ++i) {
      const double middle = (low + high) / 2;
      (middle / (1 + std::exp(-alpha * middle)) < limit_ ? low : high) = middle;
    }
    limit_ = float(low);
  }

  void soften() {
    constexpr float kNoLimit = 0x1p40f;  // where tanh is a straight line
    const float limit = fminf(limit_, kNoLimit), up_limit = fminf(up_limit_, kNoLimit);
    is_soft_ = true, per_limit_ = 1 / limit, per_up_limit_ = 1 / up_limit;
    gain_ = limit * up_limit, offset_ *= limit, limit_ = up_limit_ = INFINITY;
  }

  float terms_[kTerms] = {}, limit_, up_limit_, offset_;
  float per_limit_ = 1, per_up_limit_ = 1, gain_ = 1;
  bool is_silu_, is_soft_ = false;
};

}  // namespace gemm_dispatch::moe
