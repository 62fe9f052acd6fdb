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
  static_assert(Stages::kWeightSlices == 1 && Tiling::kSlabCols == kSlab);

 public:
  using Scales = GroupAndRowScales<Stages, Columns>;
  static constexpr bool kHasPartialSums = true;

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
    GD_KEEP_LOOP
    for (;; reader_.release()) {
      reader_.await();
      GD_KEEP_LOOP
      for (int pack = 0; pack < Scales::Groups::kPacks; pack += kBlockPacks) {
        GD_UNROLL
        for (int slab = 0; slab < Tiling::kSlabs; ++slab) add_block(slab, pack, sums.at[slab]);
      }
      if (--steps == 0) break;
    }

    GD_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      const float2 rows = staged_[reader_.slot()].x.of_unit(unit, seat_);
      GD_UNROLL
      for (int i = 0; i < Tiling::kSlabs * kSumsPerUnit; ++i) {
        sums.unit(i / kSumsPerUnit, unit)[i % kSumsPerUnit] *= i % 2 ? rows.y : rows.x;
      }
    }
    reader_.release_after(sums);
  }

 private:
  static constexpr bool kIsInt4 = quant::is_int4(Stages::kFormat);
  static constexpr int kBlockPacks = quant::kFp8Block / quant::kPack;

  // The packs that share a sum, and their scales' bits in each of a thread's two columns.
  template <int kPacks>
  struct Piece {
    int slab, first_pack;
    uint32_t scales[kPacks][2];
    uint32_t largest[2];
  };

  template <int kSums>
  __device__ __forceinline__ void add_block(int slab, int first_pack, float (&sums)[kSums]) const {
    const auto block = piece<kBlockPacks>(slab, first_pack);
    if (can_share_a_sum(block)) return add(block, sums);
    GD_KEEP_LOOP
    for (int i = 0; i < kBlockPacks; ++i) add(piece<1>(slab, first_pack + i), sums);
  }

  template <int kPacks>
  __device__ __forceinline__ Piece<kPacks> piece(int slab, int first_pack) const {
    Piece<kPacks> piece{slab, first_pack};
    GD_UNROLL
    for (int i = 0; i < 2 * (kIsInt4 ? 1 : kPacks); ++i) {
      const int pack = i / 2, col = i % 2;
      piece.scales[pack][col] =
          scales_.w.bits(staged_[reader_.slot()].w, first_pack + pack, 2 * slab + col, place_);
      piece.largest[col] = max(piece.largest[col], piece.scales[pack][col]);
    }
    return piece;
  }

  // A wgmma is the work of a whole warpgroup, so all its threads get the same answer.
  __device__ __forceinline__ bool can_share_a_sum(const Piece<kBlockPacks>& block) const {
    if constexpr (kIsInt4) return !scales_.has_small_groups;
    bool is_near = true;
    GD_UNROLL
    for (int i = 0; i < 2 * kBlockPacks; ++i) {
      const int largest = block.largest[i % 2], own = block.scales[i / 2][i % 2];
      // The scale 0 stands for zero, which no halving makes of another.
      is_near &= own >= max(largest - quant::kMostHalvings, min(largest, 1));
    }
    return all_of_warpgroup(is_near, seat_);
  }

  // ldmatrix hands lane t of a quad word t of a pack: the very k that wgmma wants from it.
  template <int kPacks>
  __device__ __forceinline__ void read_as_fp8(const Piece<kPacks>& piece,
                                              uint32_t (&w)[kPacks][4]) const {
    const int slab = seat_.consumer * Tiling::kSlabs + piece.slab;
    GD_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      uint32_t words[2];
      cute::SM75_U32x2_LDSM_N::copy(
          reader_.pack_at(slab, seat_.warp * 16 + seat_.lane % 16, piece.first_pack + pack),
          words[0], words[1]);
      GD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int col = i % 2, half = i / 2;
        const uint32_t halvings = piece.largest[col] - piece.scales[pack][col];
        w[pack][i] = kIsInt4 ? quant::int4_to_fp8(words[col], half)
                             : quant::mxfp4_to_fp8(words[col], half, halvings);
      }
    }
  }

  // The other consumer has the tensor cores while this one reads, and while it adds.
  template <int kPacks, int kSums>
  __device__ __forceinline__ void add(const Piece<kPacks>& piece, float (&sums)[kSums]) const {
    uint32_t w[kPacks][4];
    float partial[kSums];
    read_as_fp8(piece, w);
    pin(w);
    pin(partial);
    cute::warpgroup_arrive();
    GD_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      reader_.multiply(w[pack], (piece.first_pack + pack) * quant::kPack, partial, pack > 0);
    }
    cute::warpgroup_commit_batch();
    const float factors[] = {factor(piece.largest[0]), factor(piece.largest[1])};
    cute::warpgroup_wait<0>();
    pin(partial);
    GD_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] += partial[i] * factors[i / 2 % 2];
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
