// Weights of 4 or 12 bits. A consumer widens them in registers, where the tensor cores read them.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "hopper/mainloops/group_scales.cuh"
#include "hopper/mainloops/stage_reader.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Columns>
class PackedMainloop {
  using Tiling = typename Stages::Tiling;
  using T = NativeOf<typename Stages::X>;
  static constexpr bool kHasNibbles = quant::has_nibbles(Stages::kFormat);
  static_assert((!kHasNibbles || Stages::kWeightSlices == 1) && Tiling::kSlabCols == kSlab);

 public:
  using Scales = GroupScales<Stages, Columns>;
  static constexpr bool kHasPartialSums = true, kScalesLast = false;

  __device__ __forceinline__ PackedMainloop(StageReader<Stages> reader, const Scales& scales,
                                            const typename Scales::Stage* staged, Seat seat)
      : reader_(reader),
        scales_(scales),
        staged_(staged),
        seat_(seat),
        place_(scales.place_of(seat.col<Tiling>(0, 0), seat.lane)) {}

  template <int kUnits>
  __device__ __forceinline__ void accumulate(const Tile& tile, Sums<Tiling, kUnits>& sums) {
    // To save registers, each lane of a quad loads one of its columns'.
    const int own_col = seat_.col<Tiling>(seat_.lane % kCols / 2, seat_.lane % 2);
    const float global_scale = kHasGlobalScales ? scales_.global_scale(tile, own_col) : 0;
    pin(sums.at);
    GD_KEEP_LOOP
    for (int step = tile.first_step, end = step + tile.steps; step < end; ++step) {
      reader_.await();
      GD_UNROLL
      for (int first = 0; first < Scales::kPacks; first += kPacks) {
        Packs packs{first};
        read_words(first, packs.words);
        typename Scales::Widener wideners[kPacks][kCols];
        scales_.read(staged_[reader_.slot()], step, first, place_, seat_.lane, wideners);
        if constexpr (kUnits > kMostWarpUnits) {
          multiply_by_warpgroup(packs, wideners, sums);
        } else if constexpr (Tiling::kRows > 32) {  // it has no registers to spare
          multiply_by_warp(packs, wideners, sums);
        } else {
          quant::with_quickest(wideners, [&](const auto& chosen, uint32_t zero) {
            multiply_by_warp(packs.plus(zero), chosen, sums);
          });
        }
      }
      reader_.release();
    }
    pin(sums.at);
    GD_UNROLL
    for (int col = 0; col < kCols; ++col) {
      float factor = quant::kRest<T, Stages::kFormat>;
      if constexpr (kHasGlobalScales) factor *= __shfl_sync(~0u, global_scale, col, 4);
      GD_UNROLL
      for (int i = 0; i < 2 * kUnits; ++i) sums.unit(col / 2, i / 2)[col % 2 * 2 + i % 2] *= factor;
    }
  }

 private:
  static constexpr bool kHasGlobalScales = Stages::kFormat == Format::kNvfp4;
  static constexpr int kCols = 2 * Tiling::kSlabs;  // of one thread
  static constexpr int kPacks = lesser(Scales::kPacks, Scales::kQuad);
  // Four consumers have few registers each, and so shorter batches. So do two beside gatherers, if
  // they hold bf12's words for two slabs.
  static constexpr bool kHoldsMany =
      !kHasNibbles && Tiling::kSlabs > 1 && (Tiling::kUses & kGather);
  static constexpr int kBatchPacks = Tiling::kCrew > 2 || kHoldsMany ? 1 : 2;
  // Floats take the most registers to widen. Beside mma.sync ptxas spills some, in fp16 or in a
  // tile that fills them.
  static constexpr int kMostWarpUnits =
      (std::is_same_v<T, __half> || Tiling::kFillsRegisters) && !quant::is_int4(Stages::kFormat)
          ? 0
          : 3;

  // A thread's share of some of a stage's weights.
  struct Packs {
    int first;
    quant::Word<Stages::kFormat> words[kPacks][kCols];

    __device__ __forceinline__ Packs plus(uint32_t addend) const {
      Packs sum = *this;
      GD_UNROLL
      for (int i = 0; i < kPacks * kCols; ++i)
        sum.words[i / kCols][i % kCols] = words[i / kCols][i % kCols] + addend;
      return sum;
    }

    // One instruction's weights: the first or the second 16 k of a pack.
    template <class Wideners>
    __device__ __forceinline__ void widen(const Wideners& wideners, int pack, int half, int slab,
                                          uint32_t (&w)[4]) const {
      GD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int col = 2 * slab + i % 2;
        w[i] = quant::bit_cast<uint32_t>(wideners[pack][col](words[pack][col], 2 * half + i / 2));
      }
    }
  };

  // wgmma reads one batch of a slab while the next is being widened.
  template <class Wideners, class Sums>
  __device__ __forceinline__ void multiply_by_warpgroup(const Packs& packs,
                                                        const Wideners& wideners,
                                                        Sums& sums) const {
    GD_UNROLL
    for (int batch = 0; batch < kPacks / kBatchPacks * Tiling::kSlabs; ++batch) {
      const int slab = batch % Tiling::kSlabs, pack = batch / Tiling::kSlabs * kBatchPacks;
      uint32_t w[2 * kBatchPacks][4];
      GD_UNROLL
      for (int i = 0; i < 2 * kBatchPacks; ++i)
        packs.widen(wideners, pack + i / 2, i % 2, slab, w[i]);
      pin(w);
      cute::warpgroup_arrive();
      GD_UNROLL
      for (int i = 0; i < 2 * kBatchPacks; ++i)
        reader_.multiply(w[i], (packs.first + pack) * quant::kPack + 16 * i, sums.at[slab]);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
    }
    cute::warpgroup_wait<0>();
  }

  // However narrow, a wgmma takes longer than a few mma.sync, whose sums lie just as its own do.
  template <class Wideners, int kUnits>
  __device__ __forceinline__ void multiply_by_warp(const Packs& packs, const Wideners& wideners,
                                                   Sums<Tiling, kUnits>& sums) const {
    using Mma = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                   cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    const int row = seat_.lane % 8;
    GD_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const auto* lines = reinterpret_cast<const cute::uint128_t(*)[8]>(
          reader_.stage().x[(packs.first + pack) / 2]);
      uint32_t x[kUnits][4];
      GD_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) {
        cute::SM75_U32x4_LDSM_N::copy(
            lines[unit * kRowUnit + row][(pack % 2 * 4 + seat_.lane / 8) ^ row], x[unit][0],
            x[unit][1], x[unit][2], x[unit][3]);
      }
      GD_UNROLL
      for (int i = 0; i < 2 * Tiling::kSlabs; ++i) {
        const int slab = i % Tiling::kSlabs, half = i / Tiling::kSlabs;
        uint32_t w[4];
        packs.widen(wideners, pack, half, slab, w);
        GD_UNROLL
        for (int unit = 0; unit < kUnits; ++unit) {
          float* s = sums.unit(slab, unit);
          Mma::fma(s[0], s[1], s[2], s[3], w[0], w[1], w[2], w[3], x[unit][2 * half],
                   x[unit][2 * half + 1], s[0], s[1], s[2], s[3]);
        }
      }
    }
    __syncwarp();
  }

  // ldmatrix hands lane t of a quad word t of a pack: the very k that wgmma wants from it.
  __device__ __forceinline__ void read_words(int first, uint32_t (&words)[kPacks][kCols]) const {
    const int line = seat_.warp * 16 + seat_.lane % 16;
    GD_UNROLL
    for (int i = 0; i < kPacks / 2 * Tiling::kSlabs; ++i) {
      const int slab = i % Tiling::kSlabs, pack = i / Tiling::kSlabs * 2;
      cute::SM75_U32x4_LDSM_N::copy(reader_.pack_at(seat_.consumer * Tiling::kSlabs + slab, line,
                                                    first + pack + seat_.lane / 16),
                                    words[pack][2 * slab], words[pack][2 * slab + 1],
                                    words[pack + 1][2 * slab], words[pack + 1][2 * slab + 1]);
    }
  }

  __device__ __forceinline__ void read_words(int first,
                                             quant::PlaneWords (&words)[kPacks][kCols]) const {
    GD_UNROLL
    for (int i = 0; i < kPacks / 2 * kCols; ++i) {
      const int col = i % kCols, pack = i / kCols * 2;
      const int slab = seat_.consumer * Tiling::kSlabs + col / 2;
      const int line = seat_.warp * 16 + col % 2 * 8 + seat_.lane / 4;
      GD_UNROLL
      for (int plane = 0; plane < quant::kPlanes; ++plane) {
        const uint2 both =
            reader_.words_at(slab, line, (first + pack) / 2 * quant::kPlanes + plane, seat_.lane);
        words[pack][col].at[plane] = both.x, words[pack + 1][col].at[plane] = both.y;
      }
    }
  }

  StageReader<Stages> reader_;
  const Scales& scales_;
  const typename Scales::Stage* const staged_;
  const Seat seat_;
  const int place_;
};

}  // namespace gemm_dispatch::hopper
