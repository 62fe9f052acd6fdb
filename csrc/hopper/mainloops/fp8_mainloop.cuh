// e4m3 operands. The tensor cores keep only about 13 bits, so they sum one block of K at a time,
// and the consumer adds that to its fp32 sums while the other consumer has the tensor cores.
// fp8_block scales each block as it is added, and fp8 the finished sums.
#pragma once

#include "hopper/mainloops/block_scales.cuh"
#include "hopper/mainloops/stage_reader.cuh"

namespace gemm_dispatch::hopper {

template <class Stages, class Columns>
class Fp8Mainloop {
  using Tiling = typename Stages::Tiling;
  static constexpr bool kIsByBlock = Stages::kFormat == Format::kFp8Block;

 public:
  using Scales = Fp8Scales<Stages, Columns>;
  static constexpr bool kHasPartialSums = true, kScalesLast = !kIsByBlock;

  __device__ __forceinline__ Fp8Mainloop(StageReader<Stages> reader, const Scales&,
                                         const typename Scales::Stage* scales, Seat seat)
      : reader_(reader), scales_(scales), seat_(seat) {}

  template <int kUnits>
  __device__ __forceinline__ void accumulate(const Tile& tile, Sums<Tiling, kUnits>& sums) {
    // A piece is one slab of one block. Narrow ones all go at once, to share a wait.
    constexpr int kPieces = Stages::kSlices * Tiling::kSlabs, kPerPiece = kUnits * kSumsPerUnit;
    constexpr int kAtOnce = kPieces * kPerPiece <= 64 ? kPieces : 1;
    float partial[kAtOnce][kPerPiece];
    std::conditional_t<kIsByBlock, Factors<kUnits>, NoFactors> factors;
    const int steps = tile.steps;

    GD_KEEP_LOOP
    for (int step = 0; step < steps; ++step) {
      reader_.await();
      GD_UNROLL
      for (int first = 0; first < kPieces; first += kAtOnce) {
        start(first, partial);
        if (first == 0) factors.read(scales_[reader_.slot()], seat_);
        cute::warpgroup_wait<0>();
        pin(partial);
        if (first + kAtOnce == kPieces && (kIsByBlock || step + 1 < steps)) reader_.release();
        GD_UNROLL
        for (int i = 0; i < kAtOnce; ++i) factors.add(first + i, partial[i], sums);
      }
    }
  }

  __device__ __forceinline__ void scale_and_release(const Tile& tile, TileSums<Tiling>& sums) {
    scales_[reader_.slot()].template apply<float>(tile, seat_, sums);
    reader_.release_after(sums);
  }

 private:
  struct NoFactors {
    __device__ __forceinline__ void read(const typename Scales::Stage&, Seat) {}

    template <class Sums>
    __device__ __forceinline__ void add(int piece, const float* partial, Sums& sums) const {
      GD_UNROLL
      for (int i = 0; i < Sums::kPerSlab; ++i) sums.at[piece % Tiling::kSlabs][i] += partial[i];
    }
  };

  // A thread's scales for a whole stage, read once, while the tensor cores are at work.
  template <int kUnits>
  struct Factors {
    float x[Stages::kSlices][kUnits][2];
    float2 w[Stages::kSlices][Tiling::kSlabs];

    __device__ __forceinline__ void read(const typename Scales::Stage& stage, Seat seat) {
      __syncwarp();  // or ptxas moves the reads in among the wgmmas, which then wait for them
      GD_UNROLL
      for (int slice = 0; slice < Stages::kSlices; ++slice) {
        GD_UNROLL
        for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
          w[slice][slab] = stage.w[slice][seat.consumer * Tiling::kSlabs + slab];
        }
        // Unless they are regrouped, a consumer's columns all lie in one block.
        const float common = Columns::kRegrouped ? 1 : w[slice][0].x;
        GD_UNROLL
        for (int unit = 0; unit < kUnits; ++unit) {
          const float2 rows = stage.x[slice].of_unit(unit, seat);
          x[slice][unit][0] = rows.x * common;
          x[slice][unit][1] = rows.y * common;
        }
      }
      pin(x);
      __syncwarp();  // before the stage is released
    }

    __device__ __forceinline__ void add(int piece, const float* partial,
                                        Sums<Tiling, kUnits>& sums) const {
      const int slice = piece / Tiling::kSlabs, slab = piece % Tiling::kSlabs;
      GD_UNROLL
      for (int i = 0; i < kUnits * kSumsPerUnit; ++i) {
        const float row = x[slice][i / kSumsPerUnit][i % 2];
        const float col = i / 2 % 2 ? w[slice][slab].y : w[slice][slab].x;
        sums.at[slab][i] += Columns::kRegrouped ? partial[i] * row * col : partial[i] * row;
      }
    }
  };

  template <int kAtOnce, int kPerPiece>
  __device__ __forceinline__ void start(int first, float (&partial)[kAtOnce][kPerPiece]) const {
    pin(partial);
    cute::warpgroup_arrive();
    GD_UNROLL
    for (int k = 0; k < quant::kFp8Block; k += StageReader<Stages>::kMmaDepth) {
      GD_UNROLL
      for (int piece = first; piece < first + kAtOnce; ++piece) {
        reader_.multiply(piece % Tiling::kSlabs, piece / Tiling::kSlabs * quant::kFp8Block + k,
                         partial[piece - first], k > 0);
      }
    }
    cute::warpgroup_commit_batch();
  }

  StageReader<Stages> reader_;
  const typename Scales::Stage* const scales_;
  const Seat seat_;
};

}  // namespace gemm_dispatch::hopper
