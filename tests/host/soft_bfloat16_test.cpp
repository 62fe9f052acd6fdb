// Every bfloat16 survives a round trip, and the floats between two go to the nearer or the even
// one.
#include "common/soft_bfloat16.h"

#include <cassert>

using gemm_dispatch::float_with_bits;
using gemm_dispatch::SoftBFloat16;

int main() {
  assert(SoftBFloat16{0xc020}.widened() == -2.5f);
  for (uint32_t code = 0; code <= 0xffff; ++code) {
    const auto rounded = [&](uint32_t rest) {
      return SoftBFloat16::nearest(float_with_bits(code << 16 | rest));
    };
    const float value = SoftBFloat16{uint16_t(code)}.widened();
    if (!std::isnan(value)) assert(SoftBFloat16::nearest(value).bits == code);
    if (std::isfinite(value)) {
      assert(rounded(0x7fff).bits == code);
      assert(rounded(0x8000).bits == code + code % 2);
      assert(rounded(0x8001).bits == code + 1);
    } else {
      assert(std::isnan(rounded(1).widened()) && std::isnan(rounded(0xffff).widened()));
    }
  }
}
