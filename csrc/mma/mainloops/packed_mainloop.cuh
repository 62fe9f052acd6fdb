// Weights of 4 or 12 bits, and a 16-bit x. Lane t of a quad reads word t of a pack, which holds the
// very k that the tensor cores want from that lane.
#pragma once

#include "mma/mainloops/group_scales.cuh"
#include "mma/mainloops/inputs.cuh"

namespace gemm_dispatch::mma {

template <class Tiling_, class T, Format kFormat_>
class PackedMainloop
    : public Inputs<Rows<Tiling_, T>, RowMajorWeights<Tiling_, quant::value_bits(kFormat_)>,
                    GroupScales<Tiling_, kFormat_>,
                    std::conditional_t<kFormat_ == Format::kInt4Zp, ZeroPoints<Tiling_>, Absent>> {
 public:
  using Tiling = Tiling_;
  using X = T;
  using Sums = BandSums<float, Tiling::kSlabs>;
  using Stage = typename PackedMainloop::Inputs::Stage;
  static constexpr Format kFormat = kFormat_;

  template <int kBands, class Meanwhile>
  __device__ __forceinline__ void multiply(const Call&, const Stage& stage, int, Sums* sums,
                                           Meanwhile meanwhile) const {
    Words pair;  // of packs
    uint32_t x[lesser(kBands, kReadAhead)][4];
    GD_UNROLL
    for (int band = 0; band < lesser(kBands, kReadAhead); ++band)
      this->x_.read(stage.x, band, 0, x[band]);
    GD_UNROLL
    for (int pack = 0; pack < Tiling::kDepth / quant::kPack; ++pack) {
      if (pack % 2 == 0) this->w_.read(stage.w, pack / 2, pair);
      Widener wideners[1][kOwnCols];
      GD_UNROLL
      for (int col = 0; col < kOwnCols; ++col) wideners[0][col] = widener(stage, pack, col);
      if constexpr (Tiling::kBands == 1) {  // bound by memory and by widening
        if (pack == 0) meanwhile(0), meanwhile(1);
        quant::with_quickest(wideners, [&](const auto& chosen, uint32_t zero) {
          multiply_slice<kBands>(stage, 2 * pack, pair, zero, chosen[0], x, sums);
          multiply_slice<kBands>(stage, 2 * pack + 1, pair, zero, chosen[0], x, sums);
        });
      } else {
        multiply_slice<kBands>(stage, 2 * pack, pair, 0, wideners[0], x, sums);
        if (pack == 0) meanwhile(0), meanwhile(1);
        multiply_slice<kBands>(stage, 2 * pack + 1, pair, 0, wideners[0], x, sums);
      }
    }
  }

 private:
  using Widener = quant::Widener<T, kFormat>;
  using Words = quant::Word<kFormat>[Tiling::kSlabs][4];
  static constexpr int kReadAhead = Tiling::kBands > 4 ? 4 : 2;  // bands of x; more would spill

  __device__ __forceinline__ Widener widener(const Stage& stage, int pack, int col) const {
    const auto scale = [&](int line) { return this->scales_.read(stage.scales, line, col); };
    if constexpr (kFormat == Format::kNvfp4) {
      return Widener::of(int8_t(scale(2 * pack)), int8_t(scale(2 * pack + 1)));
    } else if constexpr (!quant::is_int4(kFormat)) {
      return {quant::e8m0_as<T>(scale(pack * quant::kPack / quant::scale_span(kFormat)))};
    } else if constexpr (kFormat == Format::kInt4Zp) {
      return Widener::of(quant::bit_cast<T>(scale(pack)),
                         this->zeros_.read(stage.zeros, pack, col));
    } else {
      return {quant::bit_cast<T>(scale(pack))};
    }
  }

  template <int kBands, class Wideners, int kAhead>
  __device__ __forceinline__ void multiply_slice(const Stage& stage, int slice, const Words& pair,
                                                 uint32_t zero, const Wideners& wideners,
                                                 uint32_t (&x)[kAhead][4], Sums* sums) const {
    uint32_t w[Tiling::kSlabs][4];
    GD_UNROLL
    for (int i = 0; i < 2 * kOwnCols; ++i) {
      const int col = i / 2, second = i % 2;
      const auto word = pair[col / 2][slice / 2 % 2 * 2 + col % 2] + zero;
      w[col / 2][2 * second + col % 2] =
          quant::bit_cast<uint32_t>(wideners[col](word, slice % 2 * 2 + second));
    }
    GD_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const int now = slice * kBands + band, next = now + kAhead;
      sums[band].template add<T>(w, x[now % kAhead]);
      if (next < Tiling::kSlices * kBands)
        this->x_.read(stage.x, next % kBands, next / kBands, x[next % kAhead]);
    }
  }
};

}  // namespace gemm_dispatch::mma
