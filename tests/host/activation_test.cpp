// The activations against their definitions, evaluated by libm in double precision.
#include "moe/activation.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

using namespace gemm_dispatch::moe;

namespace {

double definition(Activation activation, double gate, double up) {
  switch (activation) {
    case Activation::kGelu:
      return up * gate * std::erfc(-gate / std::sqrt(2.0)) / 2;
    case Activation::kGeluTanh:
      return up * gate *
             (1 + std::tanh(std::sqrt(2 / M_PI) * (gate + 0.044715 * std::pow(gate, 3)))) / 2;
    case Activation::kSwigluOai:
      gate = std::min(gate, 7.0);
      return (std::clamp(up, -7.0, 7.0) + 1) * gate / (1 + std::exp(-1.702 * gate));
    default:
      return up * gate / (1 + std::exp(-gate));
  }
}

void require(bool holds, const char* what, Activation activation, float gate, float up) {
  if (holds) return;
  std::printf("%s is wrong for activation %d at gate %g, up %g\n", what, int(activation), gate, up);
  std::exit(1);
}

void check(Activation activation, float gate, float up) {
  const double expected = definition(activation, gate, up);
  const double scale = std::abs(up) + (activation == Activation::kSwigluOai);
  const double rounding = 5e-7 * std::abs(expected) + 1e-7 * scale;
  const double fit = activation == Activation::kGelu ? 1e-5 * scale : 0;
  require(std::abs(exact_gate(activation, gate, up) - expected) <= rounding, "exact_gate",
          activation, gate, up);
  require(std::abs(Gate(activation)(gate, up) - expected) <= rounding + fit, "Gate", activation,
          gate, up);
}

}  // namespace

int main() {
  for (const Activation activation :
       {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh, Activation::kSwigluOai}) {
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
  require(squares && std::isnan(relu_squared(NAN)), "relu_squared", Activation::kRelu2, 3, 0);
}
