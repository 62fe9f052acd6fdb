// 4-bit weights and e4m3 activations. A consumer turns the weights into e4m3 in registers. As in
// Fp8Mainloop, the tensor cores sum one block of K at a time, which is then added in fp32, and that
// is where the weights' scales multiply:
//
//   a block of a column    | pack | pack | pack | pack |
//   usually                |         one sum           |   times int4's scale, or mxfp4's largest
//   otherwise              | sum  | sum  | sum  | sum  |   each times its own
//
// The second is for int4's smaller groups, and for mxfp4 scales that e4m3 cannot span. No weight is
// rounded in either.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "hopper/mainloops/float_scales.cuh"
#include "hopper/mainloops/group_scales.cuh"
#include "hopper/mainloops/stage_reader.cuh"
#include "quant/nibbles_to_fp8.cuh"

namespace gemm_dispatch::hopper {

// The weights' scales come with every stage, and those of x with a tile's last.
template <class Stages, class Columns>
struct GroupAndRowScales {
  using Groups = GroupScales<Stages, Columns>;
  static constexpr int kLanes = FloatScales<Columns>::kLanes;

  Groups w;
  FloatScales<Columns> x;
  bool has_small_groups;

  struct Stage {
    typename Groups::Stage w;
    RowScales<typename Stages::Tiling> x;
  };

  struct Feed {
    const GroupAndRowScales& scales;
    const Tile& tile;
    int lane;

    __device__ __forceinline__ void load(int step, Stage& stage,
                                         cutlass::arch::ClusterTransactionBarrier& barrier) const {
      __syncwarp();
      if (cute::elect_one_sync()) {
        typename Groups::Feed{scales.w, tile, lane}.load(step, stage.w, barrier);
      }
      if (step == tile.first_step + tile.steps - 1) scales.x.copy_rows(tile, lane, stage.x);
      arrive_when_copied(barrier);
    }
  };

  GroupAndRowScales(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : w(shape, operands, columns),
        x(shape, operands, columns),
        has_small_groups(shape.w_quantization.group_size < quant::kFp8Block) {}

  __device__ __forceinline__ void prefetch_descriptors() const { w.prefetch_descriptors(); }
};

template <class Stages, class Columns>
class NibbleFp8Mainloop {
  using Tiling = typename Stages::Tiling;
  static_assert(Stages::kWeightSlices == 1 && Tiling::kSlabCols == kSlab && Tiling::kSlabs == 1);

 public:
  using Scales = GroupAndRowScales<Stages, Columns>;
  static constexpr bool kHasPartialSums = true, kScalesLast = true;

  __device__ __forceinline__ NibbleFp8Mainloop(StageReader<Stages> reader, const Scales& scales,
                                               const typename Scales::Stage* staged, Seat seat)
      : reader_(reader),
        scales_(scales),
        staged_(staged),
        seat_(seat),
        place_(scales.w.place_of(seat.col<Tiling>(0, 0))) {}

  template <int kUnits>
  __device__ __forceinline__ void accumulate(const Tile& tile, Sums<Tiling, kUnits>& sums) {
    int steps = tile.steps;
    if (steps == 0) return;
    Partial<Sums<Tiling, kUnits>::kPerSlab> partial{};
    GD_KEEP_LOOP
    for (;; reader_.release()) {
      reader_.await();
      GD_KEEP_LOOP
      for (int pack = 0; pack < Scales::Groups::kPacks; pack += kBlockPacks) {
        add_block(pack, partial, sums.at[0]);
      }
      if (--steps == 0) break;
    }
    partial.add_to(sums.at[0]);
  }

  __device__ __forceinline__ void scale_and_release(const Tile& tile, TileSums<Tiling>& sums) {
    const auto scaled = [](float sum, float row, int) { return sum * row; };
    staged_[reader_.slot()].x.apply(tile, seat_, sums, scaled);
    reader_.release_after(sums);
  }

 private:
  static constexpr bool kIsInt4 = quant::is_int4(Stages::kFormat);
  static constexpr int kBlockPacks = quant::kFp8Block / quant::kPack;

  // The packs that share a sum, and their scales' bits in each of a thread's two columns.
  template <int kPacks>
  struct Piece {
    int first_pack;
    uint32_t scales[kPacks][2];
    uint32_t largest[2];
  };

  // A piece's sums, and what they are still to be multiplied by in each column.
  template <int kSums>
  struct Partial {
    float at[kSums], factors[2];

    __device__ __forceinline__ void add_to(float (&sums)[kSums]) const {
      GD_UNROLL
      for (int i = 0; i < kSums; ++i) sums[i] += at[i] * factors[i / 2 % 2];
    }
  };

  // `partial` comes as the previous block's, and leaves as this one's. Adding it and looking up the
  // next weights take different pipes, and so go together, while the other consumer multiplies.
  template <int kSums>
  __device__ __forceinline__ void add_block(int first_pack, Partial<kSums>& partial,
                                            float (&sums)[kSums]) const {
    if (kIsInt4 && scales_.has_small_groups) {
      partial.add_to(sums);
    } else {
      const auto block = piece<kBlockPacks>(first_pack);
      uint32_t w[kBlockPacks][4];
      read_as_fp8(block, w);
      partial.add_to(sums);
      pin(sums);
      start(block, w, partial);
      // It seldom is not, so nothing waits for this.
      const bool is_right = kIsInt4 || are_near(block);
      finish(partial);
      if (is_right) return;
    }
    GD_KEEP_LOOP
    for (int i = 0; i < kBlockPacks; ++i) {
      const auto pack = piece<1>(first_pack + i);
      uint32_t w[1][4];
      read_as_fp8(pack, w);
      start(pack, w, partial);
      finish(partial);
      partial.add_to(sums);
    }
    partial.factors[0] = partial.factors[1] = 0;
  }

  template <int kPacks>
  __device__ __forceinline__ Piece<kPacks> piece(int first_pack) const {
    Piece<kPacks> piece{first_pack};
    GD_UNROLL
    for (int i = 0; i < 2 * (kIsInt4 ? 1 : kPacks); ++i) {
      const int pack = i / 2, col = i % 2;
      piece.scales[pack][col] =
          scales_.w.bits(staged_[reader_.slot()].w, first_pack + pack, col, place_);
      piece.largest[col] = max(piece.largest[col], piece.scales[pack][col]);
    }
    return piece;
  }

  // A wgmma is the work of a whole warpgroup, so all its threads get the same answer.
  __device__ __forceinline__ bool are_near(const Piece<kBlockPacks>& block) const {
    bool is_near = true;
    GD_UNROLL
    for (int col = 0; col < 2; ++col) {
      const auto& of = block.scales;
      const int largest = block.largest[col];
      const int least = min(min(of[0][col], of[1][col]), min(of[2][col], of[3][col]));
      // The scale 0 stands for zero, which no halving makes of another.
      is_near &= least >= max(largest - quant::kMostHalvings, min(largest, 1));
    }
    return all_of_warpgroup(is_near, seat_);
  }

  // ldmatrix hands lane t of a quad word t of a pack: the very k that wgmma wants from it.
  template <int kPacks>
  __device__ __forceinline__ void read_as_fp8(const Piece<kPacks>& piece,
                                              uint32_t (&w)[kPacks][4]) const {
    GD_UNROLL
    for (int first = 0; first < kPacks; first += 2) {
      const int own = piece.first_pack + first + (kPacks > 1 ? seat_.lane / 16 : 0);
      uint32_t words[2][2];
      cute::SM75_U32x4_LDSM_N::copy(
          reader_.pack_at(seat_.consumer, seat_.warp * 16 + seat_.lane % 16, own), words[0][0],
          words[0][1], words[1][0], words[1][1]);
      GD_UNROLL
      for (int i = 0; i < 4 * lesser(kPacks, 2); ++i) {
        const int pack = first + i / 4, col = i % 2, half = i / 2 % 2;
        const uint32_t word = words[i / 4][col];
        const uint32_t halvings = piece.largest[col] - piece.scales[pack][col];
        w[pack][i % 4] =
            kIsInt4 ? quant::int4_to_fp8(word, half) : quant::mxfp4_to_fp8(word, half, halvings);
      }
    }
  }

  template <int kPacks, int kSums>
  __device__ __forceinline__ void start(const Piece<kPacks>& piece, uint32_t (&w)[kPacks][4],
                                        Partial<kSums>& partial) const {
    pin(w);
    pin(partial.at);
    cute::warpgroup_arrive();
    GD_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      reader_.multiply(w[pack], (piece.first_pack + pack) * quant::kPack, partial.at, pack > 0);
    }
    cute::warpgroup_commit_batch();
    partial.factors[0] = factor(piece.largest[0]), partial.factors[1] = factor(piece.largest[1]);
  }

  template <int kSums>
  __device__ __forceinline__ static void finish(Partial<kSums>& partial) {
    cute::warpgroup_wait<0>();
    pin(partial.at);
  }

  __device__ __forceinline__ float factor(uint32_t bits) const {
    if constexpr (kIsInt4) {
      return scales_.w.value_of(bits);
    } else {
      return decode_e8m0(bits) * (1 / quant::kMxfp4Gain);
    }
  }

  StageReader<Stages> reader_;
  const Scales& scales_;
  const typename Scales::Stage* const staged_;
  const Seat seat_;
  const int place_;
};

}  // namespace gemm_dispatch::hopper
