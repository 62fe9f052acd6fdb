// 4-bit weights and a 16-bit x. ldmatrix hands lane t of a quad word t of a pack, which holds the
// very k that the tensor cores want from that lane.
#pragma once

#include "mma/mainloops/group_scales.cuh"
#include "mma/mainloops/inputs.cuh"

namespace gemm_dispatch::mma {

template <class Tiling_, class T, Format kFormat_>
class NibbleMainloop
    : public Inputs<Rows<Tiling_, T>, RowMajorWeights<Tiling_, 4>, GroupScales<Tiling_, kFormat_>,
                    std::conditional_t<kFormat_ == Format::kInt4Zp, ZeroPoints<Tiling_>, Absent>> {
 public:
  using Tiling = Tiling_;
  using X = T;
  using Sums = BandSums<float, Tiling::kSlabs>;
  using Stage = typename NibbleMainloop::Inputs::Stage;
  static constexpr Format kFormat = kFormat_;

  template <int kBands>
  __device__ __forceinline__ void multiply(const Call&, const Stage& stage, int, Sums* sums) const {
    Words pair;  // of packs
    GD_UNROLL
    for (int pack = 0; pack < Tiling::kDepth / quant::kPack; ++pack) {
      if (pack % 2 == 0) this->w_.read(stage.w, pack / 2, pair);
      Widener wideners[1][kOwnCols];
      GD_UNROLL
      for (int col = 0; col < kOwnCols; ++col) wideners[0][col] = widener(stage, pack, col);
      const auto use = [&](const auto& chosen, uint32_t zero) {
        multiply_pack<kBands>(stage, pack, pair, zero, chosen[0], sums);
      };
      if constexpr (Tiling::kBands == 1) {  // bound by widening, not by the tensor cores
        quant::with_quickest(wideners, use);
      } else {
        use(wideners, 0);
      }
    }
  }

 private:
  using Widener = quant::Widener<T, kFormat>;
  using Words = uint32_t[Tiling::kSlabs][4];

  __device__ __forceinline__ Widener widener(const Stage& stage, int pack, int col) const {
    const auto scale = [&](int line) { return this->scales_.read(stage.scales, line, col); };
    if constexpr (kFormat == Format::kNvfp4) {
      return Widener::of(int8_t(scale(2 * pack)), int8_t(scale(2 * pack + 1)));
    } else if constexpr (kFormat == Format::kMxfp4) {
      return {quant::e8m0_as<T>(scale(pack))};
    } else if constexpr (kFormat == Format::kInt4Zp) {
      return Widener::of(quant::bit_cast<T>(scale(pack)),
                         this->zeros_.read(stage.zeros, pack, col));
    } else {
      return {quant::bit_cast<T>(scale(pack))};
    }
  }

  template <int kBands, class Wideners>
  __device__ __forceinline__ void multiply_pack(const Stage& stage, int pack, const Words& pair,
                                                uint32_t zero, const Wideners& wideners,
                                                Sums* sums) const {
    GD_UNROLL
    for (int half = 0; half < 2; ++half) {
      Words w;
      GD_UNROLL
      for (int i = 0; i < 2 * kOwnCols; ++i) {
        const int col = i / 2, second = i % 2;
        const uint32_t word = pair[col / 2][pack % 2 * 2 + col % 2] + zero;
        w[col / 2][2 * second + col % 2] =
            quant::bit_cast<uint32_t>(wideners[col](word, 2 * half + second));
      }
      GD_UNROLL
      for (int band = 0; band < kBands; ++band) {
        if (band == 4) __syncwarp();  // or ptxas reads x so far ahead that it spills
        uint32_t x[4];
        this->x_.read(stage.x, band, 2 * pack + half, x);
        sums[band].template add<T>(w, x);
      }
    }
  }
};

}  // namespace gemm_dispatch::mma
