// The activations against their definitions, evaluated by libm in double precision.
#include "moe/gate.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

using namespace gemm_dispatch::moe;

namespace {

double definition(const Activation& activation, double gate, double up) {
  const double limit = activation.limit;
  const double up_limit = activation.up_limit,
               sigmoid = 1 / (1 + std::exp(-activation.alpha * gate));
  if (activation.function == Function::kSitu) {
    up = std::isinf(up_limit) ? up : up_limit * std::tanh(up / up_limit);
    return limit * std::tanh(gate / limit) * sigmoid * (up + activation.offset);
  }
  up = std::clamp(up, -up_limit, up_limit) + activation.offset;
  if (activation.function == Function::kSiluThenClamp) return up * std::min(gate * sigmoid, limit);
  gate = std::min(gate, limit);
  switch (activation.function) {
    case Function::kGelu:
      return up * gate * std::erfc(-gate / std::sqrt(2.0)) / 2;
    case Function::kGeluTanh:
      return up * gate *
             (1 + std::tanh(std::sqrt(2 / M_PI) * (gate + 0.044715 * std::pow(gate, 3)))) / 2;
    default:
      return up * gate / (1 + std::exp(-activation.alpha * gate));
  }
}

void require(bool holds, const char* what, Activation activation, float gate, float up) {
  if (holds) return;
  std::printf("%s is wrong for function %d at gate %g, up %g\n", what, int(activation.function),
              gate, up);
  std::exit(1);
}

void check(Activation activation, float gate, float up) {
  const double expected = definition(activation, gate, up);
  const double scale = std::abs(up) + activation.offset;
  const double rounding = 5e-7 * std::abs(expected) + 1e-7 * scale;
  const double fit = activation.function == Function::kGelu ? 1e-5 * scale : 0;
  require(std::abs(exact_gate(activation, gate, up) - expected) <= rounding, "exact_gate",
          activation, gate, up);
  require(std::abs(Gate(activation)(gate, up) - expected) <= rounding + fit, "Gate", activation,
          gate, up);
}

}  // namespace

int main() {
  constexpr Gating kHalves = Gating::kHalves;
  for (const Activation activation : {Activation{Function::kSilu, kHalves},
                                      {Function::kGelu, kHalves},
                                      {Function::kGeluTanh, kHalves},
                                      {Function::kSilu, kHalves, 1.7, 7, 1},
                                      {Function::kGelu, kHalves, 1, 10},
                                      {Function::kSiluThenClamp, kHalves, 1, 7},
                                      {Function::kSiluThenClamp, kHalves, 0.5, 0.25, 1, 3},
                                      {Function::kSitu, kHalves, 1, 4, 0, 25},
                                      {Function::kSitu, kHalves, 1, 1, 1, INFINITY}}) {
    for (const float up : {-30.f, -7.f, -1.f, 0.f, 0.3f, 6.5f, 9.f}) {
      for (int step = -20000; step <= 20000; ++step) check(activation, step / 1000.f, up);
      for (float far = 20; far < 1e36f; far *= 1.5f) {
        check(activation, far, up);
        check(activation, -far, up);
      }
    }
    for (const float gate : {1.f, NAN}) {
      const float up = std::isnan(gate) ? 1 : NAN;
      require(std::isnan(Gate(activation)(gate, up)), "Gate", activation, gate, up);
      require(std::isnan(exact_gate(activation, gate, up)), "exact_gate", activation, gate, up);
    }
  }
  const bool squares = relu_squared(-3) == 0 && relu_squared(3) == 9;
  require(squares && std::isnan(relu_squared(NAN)), "relu_squared", {}, 3, 0);
}
