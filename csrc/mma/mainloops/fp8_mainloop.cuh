// An FP8 x, with FP8 or 4-bit weights. Each run of K that shares its scales is summed apart, then
// scaled and added in fp32, which also makes up for the short sums of FP8 tensor cores.
#pragma once

#include "mma/mainloops/block_scales.cuh"
#include "mma/mainloops/group_scales.cuh"
#include "mma/mainloops/inputs.cuh"
#include "quant/nibbles_to_fp8.cuh"

namespace gemm_dispatch::mma {

// Only these cards have an FP8 mma.sync: for 9.0 and 10.0, ptxas widens both operands at every
// instruction. So the rest widen each value once, which is exact. In bf16 so is an e2m1 times its
// scale, and then no run needs a sum of its own.
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
template <Format>
using Fp8Operand = E4m3;
#else
template <Format kFormat>
using Fp8Operand = std::conditional_t<kFormat == Format::kMxfp4Fp8, BFloat16, __half>;
#endif

template <class Tiling, Format kFormat>
using Fp8Scales = std::conditional_t<
    quant::has_nibbles(kFormat), GroupScales<Tiling, kFormat>,
    std::conditional_t<kFormat == Format::kFp8Block, BlockScales<Tiling>, Absent>>;

template <class Tiling_, Format kFormat_>
class Fp8Mainloop : public Inputs<Rows<Tiling_, E4m3, Fp8Operand<kFormat_>>,
                                  RowMajorWeights<Tiling_, quant::has_nibbles(kFormat_) ? 4 : 8>,
                                  Fp8Scales<Tiling_, kFormat_>> {
 public:
  using Tiling = Tiling_;
  using X = E4m3;
  using Sums = BandSums<float, Tiling::kSlabs>;
  using Stage = typename Fp8Mainloop::Inputs::Stage;
  static constexpr Format kFormat = kFormat_;

  __device__ __forceinline__ void begin(const Call& call, const Tile& tile) {
    if constexpr (kFormat == Format::kFp8Block) this->scales_.begin(call, tile);
  }

  template <int kBands, class Meanwhile>
  __device__ __forceinline__ void multiply(const Call& call, const Stage& stage, int step,
                                           Sums* sums, Meanwhile meanwhile) const {
    meanwhile(0), meanwhile(1);
    if constexpr (std::is_same_v<Operand, BFloat16>) {
      GD_UNROLL
      for (int slice = 0; slice < Tiling::kSlices; ++slice) add_scaled<kBands>(stage, slice, sums);
    } else if (is_one_run(call)) {
      add_run<kBands, Tiling::kSlices>(call, stage, step, 0, sums);
    } else {
      // Unrolled, ptxas would put off the scaling, and spill what waits for it.
      GD_KEEP_LOOP
      for (int slice = 0; slice < Tiling::kSlices; ++slice)
        add_run<kBands, 1>(call, stage, step, slice, sums);
    }
  }

 private:
  static constexpr bool kHasNibbles = quant::has_nibbles(kFormat);
  using Operand = Fp8Operand<kFormat>;
  static constexpr int kPlanes = sizeof(Operand);
  using Words = uint32_t[Tiling::kSlabs][4];
  static_assert(Tiling::kStrips == 1 && Tiling::kDepth == quant::kFp8Block);

  // Whether a whole step shares its scales. Otherwise a slice, which is a pack, does.
  __device__ __forceinline__ static bool is_one_run(const Call& call) {
    if (kFormat == Format::kInt4Fp8) return call.shape.w_quantization.group_size >= Tiling::kDepth;
    return !kHasNibbles;
  }

  template <int kBands>
  __device__ __forceinline__ void add_scaled(const Stage& stage, int slice, Sums* sums) const {
    Words read, w[kPlanes];
    this->w_.read(stage.w, slice / 2, read);
    GD_UNROLL
    for (int i = 0; i < 4 * kOwnCols; ++i) {
      const int col = i / 4, pair = i % 4;
      const quant::Widener<Operand, Format::kMxfp4> widener{
          quant::e8m0_as<Operand>(this->scales_.read(stage.scales, slice, col))};
      w[pair / 2][col / 2][pair % 2 * 2 + col % 2] =
          quant::bit_cast<uint32_t>(widener(read[col / 2][slice % 2 * 2 + col % 2], pair));
    }
    GD_UNROLL
    for (int i = 0; i < kBands * kPlanes; ++i) {
      uint32_t x[4];
      this->x_.read(stage.x, i % kBands, slice, x, i / kBands);
      sums[i % kBands].template add<Operand>(w[i / kBands], x);
    }
  }

  template <int kBands, int kRun>
  __device__ __forceinline__ void add_run(const Call& call, const Stage& stage, int step, int first,
                                          Sums* sums) const {
    float scales[kOwnCols];
    GD_UNROLL
    for (int col = 0; col < kOwnCols; ++col) scales[col] = of_column(call, stage, step, first, col);
    Words w[kRun][kPlanes];
    GD_UNROLL
    for (int i = 0; i < kRun; ++i) read_weights(stage, first + i, w[i]);
    GD_UNROLL
    for (int band = 0; band < kBands; ++band) {
      Sums run{};
      GD_UNROLL
      for (int i = 0; i < kRun * kPlanes; ++i) {
        uint32_t x[4];
        this->x_.read(stage.x, band, first + i / kPlanes, x, i % kPlanes);
        run.template add<Operand>(w[i / kPlanes][i % kPlanes], x);
      }
      GD_UNROLL
      for (int i = 0; i < 4 * kOwnCols; ++i) {
        const int row = i / kOwnCols, col = i % kOwnCols;
        // Left to itself the compiler fuses only some, and a row's bits depend on its tile.
        float& sum = sums[band].at(row, col);
        sum = fmaf(run.at(row, col), of_row(stage, band, row) * scales[col], sum);
      }
    }
  }

  __device__ __forceinline__ void read_weights(const Stage& stage, int slice,
                                               Words (&planes)[kPlanes]) const {
    Words read;
    this->w_.read(stage.w, kHasNibbles ? slice / 2 : slice, read);
    GD_UNROLL
    for (int i = 0; i < 4 * Tiling::kSlabs; ++i) {
      const int slab = i / 4, j = i % 4;
      uint32_t word = read[slab][j];
      if constexpr (kHasNibbles)  // of two packs
        word = looked_up(slice % 2 ? read[slab][2 + j % 2] : read[slab][j % 2], j / 2);
      GD_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane)
        planes[plane][slab][j] = kPlanes == 1 ? word : quant::widen_fp8(word, plane);
    }
  }

  __device__ __forceinline__ uint32_t looked_up(uint32_t word, int half) const {
    if constexpr (kFormat == Format::kMxfp4Fp8) {
      return lookup_(word, half, quant::Mxfp4ToFp8::magnitudes_under(0), 0);
    } else {
      return lookup_(word, half);
    }
  }

  // The epilogue applies a scale that spans a whole row.
  __device__ __forceinline__ float of_row(const Stage& stage, int band, int row) const {
    if constexpr (kFormat == Format::kFp8Block)
      return this->scales_.of_row(stage.scales, band, row);
    return 1;
  }

  __device__ __forceinline__ float of_column(const Call& call, const Stage& stage, int step,
                                             int slice, int col) const {
    if constexpr (kFormat == Format::kFp8Block) {
      return this->scales_.of_pair(call, step, col / 2);
    } else if constexpr (kFormat == Format::kMxfp4Fp8) {
      return decode_e8m0(this->scales_.read(stage.scales, slice, col)) * (1 / quant::kMxfp4Gain);
    } else if constexpr (kFormat == Format::kInt4Fp8) {
      const uint32_t bits = this->scales_.read(stage.scales, slice, col);
      return call.shape.dtype == DType::kFloat16 ? quant::scale_from(bits, DType::kFloat16)
                                                 : quant::scale_from(bits, DType::kBFloat16);
    } else {
      return 1;
    }
  }

  const std::conditional_t<kFormat == Format::kInt4Fp8, quant::Int4ToFp8,
                           std::conditional_t<kHasNibbles, quant::Mxfp4ToFp8, bool>>
      lookup_{};
};

}  // namespace gemm_dispatch::mma
