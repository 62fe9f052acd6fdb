// Every code of the narrow formats against its definition, and the order of nibbles in a pack.
#include "quant/formats.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <random>

#include "common/codes.h"

#define __device__
#define __forceinline__ inline

// What nibbles_to_fp8.cuh has the GPU do.
uint32_t permuted(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t selector = selectors >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? byte / 128 * 0xff : byte) << 8 * i;
  }
  return result;
}
uint32_t high_half(uint32_t word) { return word >> 16; }
uint32_t hidden(uint32_t constant) { return constant; }

#include "quant/nibbles_to_fp8.cuh"

using namespace gemm_dispatch;
using namespace gemm_dispatch::quant;

namespace {

void require(bool holds, const char* what, double argument) {
  if (holds) return;
  std::printf("%s is wrong at %.9g\n", what, argument);
  std::exit(1);
}

// Tells the zeros apart, and takes any NaN for any other.
bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

double e4m3(int code) {
  const int exponent = code / 8 % 16, mantissa = code % 8;
  if (exponent == 15 && mantissa == 7) return NAN;
  const double magnitude =
      exponent == 0 ? std::ldexp(mantissa / 8.0, -6) : std::ldexp(1 + mantissa / 8.0, exponent - 7);
  return code < 128 ? magnitude : -magnitude;
}

void check_decoding() {
  for (int code = 0; code < 256; ++code) {
    require(same(decode_e4m3(code), e4m3(code)), "decode_e4m3", code);
    const double power = code == 0 ? 0 : code == 255 ? INFINITY : std::ldexp(1.0, code - 127);
    require(same(decode_e8m0(code), power), "decode_e8m0", code);
  }
  const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (int code = 0; code < 16; ++code) {
    require(same(decode_e2m1(code), code < 8 ? e2m1[code] : -e2m1[code - 8]), "decode_e2m1", code);
    require(decode_int4(code) + 8 == code, "decode_int4", code);
  }
}

void check_encodes(float magnitude, uint32_t code) {
  require(encode_e4m3(magnitude) == code, "encode_e4m3", magnitude);
  require(encode_e4m3(-magnitude) == code + 128, "encode_e4m3", -magnitude);
}

void check_encoding() {
  constexpr uint32_t kLargest = 0x7e;
  for (uint32_t code = 0; code < kLargest; ++code) {
    const float halfway = (e4m3(code) + e4m3(code + 1)) / 2;
    check_encodes(e4m3(code), code);
    check_encodes(std::nextafter(halfway, 0.f), code);
    check_encodes(halfway, code + code % 2);
    check_encodes(std::nextafter(halfway, INFINITY), code + 1);
  }
  for (const float large : {448.f, 464.f, 480.f, 3e38f, INFINITY}) check_encodes(large, kLargest);
  check_encodes(1e-45f, 0);
  require(std::isnan(e4m3(encode_e4m3(NAN))), "encode_e4m3", NAN);
}

void check_nibble_order() {
  for (int k = 0; k < 3 * kPack; ++k) {
    uint8_t row[3 * kPackBytes] = {};
    row[nibble_of(k) / 2] = 0xf << nibble_of(k) % 2 * 4;
    for (int word_index = 0; word_index < 3 * 4; ++word_index) {
      uint32_t word;
      memcpy(&word, row + 4 * word_index, sizeof word);
      for (int j = 0; j < 4; ++j) {
        const int first = word_index / 4 * kPack + 8 * j + 2 * (word_index % 4);
        const uint32_t expected = k == first ? 0xf : k == first + 1 ? 0xf0000 : 0;
        require((word >> 4 * j & 0x000f000f) == expected, "nibble_of", k);
      }
    }
    // hgemm finds four in a row from the first.
    for (const auto place : {nibble_of, nibble_for_fp8_of}) {
      require(place(k) == place(k - k % 4) + place(k % 4), "a run of nibbles", k);
    }
  }
}

// As the widening reads a lane's three words.
void check_bales() {
  std::mt19937 random(0);
  uint32_t bales[64][kPlanes][8];
  for (auto& bale : bales) {
    for (int i = 0; i < kPlanes * 8; ++i) bale[i / 8][i % 8] = random();
  }
  for (int k = 0; k < 64 * kBale; ++k) {
    const int word = k % 8 / 2 * 2 + k / kPack % 2, j = k % kPack / 8;
    const uint32_t both = bales[k / kBale][2][word];
    const uint32_t tops = (j < 2 ? both : both >> 4 | both << 28) & kTops;
    const uint32_t pair = permuted(bales[k / kBale][j / 2][word], tops, j % 2 ? 0x7362 : 0x5140);
    const uint32_t bits = pair >> 16 * (k % 2) & 0xffff;
    require(e4m7_at(reinterpret_cast<const uint8_t*>(bales), k) == bits, "e4m7_at", k);
    const int exponent = bits >> 7 & 15, mantissa = bits & 127;
    const double size = std::ldexp(mantissa + (exponent ? 128 : 0), greater(exponent, 1) - 21);
    require(same(decode_e4m7(bits), bits >> 15 ? -size : size), "decode_e4m7", bits);
  }
}

// Byte i of half h of word t is what an 8-bit tensor core takes for k = 16 * h + 4 * t + i.
void check_nibbles_to_fp8() {
  std::mt19937 random(0);
  for (int trial = 0; trial < 4096; ++trial) {
    uint32_t codes[kPack], words[4] = {};
    for (int k = 0; k < kPack; ++k) {
      codes[k] = random() % 16;
      words[nibble_for_fp8_of(k) / 8] |= codes[k] << nibble_for_fp8_of(k) % 8 * 4;
    }
    for (int k = 0; k < kPack; ++k) {
      const uint32_t word = words[k % 16 / 4];
      const auto value = [&](uint32_t four) { return e4m3(four >> 8 * (k % 4) & 0xff); };
      require(value(Int4ToFp8()(word, k / 16)) == decode_int4(codes[k]), "Int4ToFp8", codes[k]);
      const uint32_t common = common_scale(1 + trial % 255);
      const ByteTable magnitudes = Mxfp4ToFp8::magnitudes_under(common);
      for (int halvings = 0; halvings <= kMostHalvings; ++halvings) {
        const double expected = std::ldexp(decode_e2m1(codes[k]) * kMxfp4Gain, -halvings);
        const uint32_t four = Mxfp4ToFp8()(word, k / 16, magnitudes, common - halvings);
        require(same(value(four), expected), "Mxfp4ToFp8", expected);
      }
    }
  }
}

// Each scale is a halving of its common one. No other is a halving of zero's, zero is one of no
// other's, and only a NaN's is a NaN.
void check_common_scales() {
  for (uint32_t scale = 0; scale < 256; ++scale) {
    const uint32_t common = common_scale(scale);
    require(common - scale <= kMostHalvings, "common_scale", scale);
    require(scale == 0 ? common == 0 : common > kMostHalvings, "common_scale", scale);
    require(scale == 255 ? common == 255 : common < 255, "common_scale", scale);
  }
}

void check_scales() {
  for (const Format format : {Format::kFp8Block, Format::kInt8}) {
    const float limit = format == Format::kInt8 ? 127 : 448;
    for (float largest = 1e-30f; largest < 3e38f; largest *= 1.01f) {
      const float top = largest * (1 / activation_scale(format, largest, false));
      require(std::abs(top - limit) < 1e-3f, "activation_scale", largest);
      const float power = activation_scale(format, largest, true), used = largest / power;
      const bool is_least = limit / 2 - 1e-3f < used && used < limit + 1e-3f;
      require(is_least && bits_of(power) << 9 == 0, "a power of two", largest);
    }
    for (const bool is_power : {false, true}) {
      require(std::isnormal(1 / activation_scale(format, 0, is_power)), "activation_scale", 0);
      require(std::isnan(activation_scale(format, NAN, is_power)), "activation_scale", NAN);
      require(std::isinf(activation_scale(format, INFINITY, is_power)), "activation_scale",
              INFINITY);
    }
  }
}

}  // namespace

int main() {
  check_decoding();
  check_encoding();
  check_nibble_order();
  check_bales();
  check_nibbles_to_fp8();
  check_common_scales();
  check_scales();
}
