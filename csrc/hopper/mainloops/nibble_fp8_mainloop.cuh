// 4-bit weights and e4m3 activations. A consumer turns the weights into e4m3 in registers, and none
// is rounded. The tensor cores keep only about 13 bits, so they sum a part of K at a time. That is
// then added in fp32, times the scale that its weights share:
//
//   int4                    | block | block | block | block |      a group's
//   mxfp4                   |   a chain of up to 1024       |      a common one, which each pack's
//                                                                  own is a power of two below
//   either, if it must      | . | . | . | . | . | . | . | . |      each pack's own
//
// The last is for int4's smaller groups, and for a stage of mxfp4 scales that e4m3 cannot span.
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
  // Chains end between stages, so only with one depth do all tiles give the same bits.
  static_assert(Tiling::kDepth == 256);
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
    if (tile.steps == 0) return;
    packs_left_ = lesser(tile.steps * kPacks, scales_.w.packs() - tile.first_step * kPacks);
    reader_.await();
    if constexpr (kIsInt4) {
      scales_.has_small_groups ? add_small_groups(sums.at[0]) : add_blocks(sums.at[0]);
    } else {
      add_chains(sums.at[0]);
    }
  }

  __device__ __forceinline__ void scale_and_release(const Tile& tile, TileSums<Tiling>& sums) {
    const auto scaled = [](float sum, float row, int) { return sum * row; };
    staged_[reader_.slot()].x.apply(tile, seat_, sums, scaled);
    reader_.release_after(sums);
  }

 private:
  static constexpr bool kIsInt4 = quant::is_int4(Stages::kFormat);
  using Lookup = std::conditional_t<kIsInt4, quant::Int4ToFp8, quant::Mxfp4ToFp8>;

  // Of a stage, of a block, and of the wgmmas that start together.
  static constexpr int kPacks = Scales::Groups::kPacks;
  static constexpr int kBlockPacks = quant::kFp8Block / quant::kPack, kBatchPacks = 2;
  static constexpr int kLongestChain = 4;  // stages
  // A short tile waits for memory, and so gives each stage back before it asks for the next.
  static constexpr bool kHoldsStages = Tiling::kRows > 64;

  // What packs that share a sum have in common, in each of a thread's two columns.
  struct Shared {
    uint32_t scales[2];
    quant::ByteTable magnitudes[2];  // mxfp4's
  };

  template <int kCount>
  struct Weights {
    uint32_t at[kCount][4];
  };
  using Batch = Weights<kBatchPacks>;

  template <int kSums>
  __device__ __forceinline__ void add_small_groups(float (&sums)[kSums]) {
    GD_KEEP_LOOP
    do {
      add_packs_apart(sums);
    } while (next_stage(false));
  }

  // Here and below, no wgmma is in flight where a loop closes. If one were, ptxas would set its
  // registers aside for the whole kernel, and for each width.
  template <int kSums>
  __device__ __forceinline__ void add_blocks(float (&sums)[kSums]) {
    float partial[kSums];
    Batch batch = read<kBatchPacks>({}, 0);
    GD_KEEP_LOOP
    for (bool has_more = true; has_more;) {
      GD_UNROLL
      for (int first = 0; first < kPacks; first += kBlockPacks) {
        const int next = (first + kBlockPacks) % kPacks;
        const Shared shared = shared_by<1>(first);
        start_all<kBlockPacks>(shared, first, batch, partial, false);
        if (next == 0) has_more = next_stage(kHoldsStages);
        batch = read<kBatchPacks>({}, next);
        finish(next == 0 && has_more);
        add(shared, partial, sums);
      }
    }
  }

  template <int kSums>
  __device__ __forceinline__ void add_chains(float (&sums)[kSums]) {
    GD_KEEP_LOOP
    for (bool has_more = true; has_more;) {
      const Shared shared = shared_by<kPacks>(0);
      if (!can_share(shared)) {
        add_packs_apart(sums);
        has_more = next_stage(false);
        continue;
      }
      float partial[kSums] = {};
      pin(partial);
      Batch batch = read<kBatchPacks>(shared, 0);
      GD_KEEP_LOOP
      for (int stages = 1;; ++stages) {
        start_all<kPacks>(shared, 0, batch, partial, true);
        has_more = next_stage(kHoldsStages);
        if (!has_more || stages == kLongestChain) break;
        batch = read<kBatchPacks>(shared, 0);
        if (!can_share(shared)) break;
        finish(true);
      }
      finish(has_more);
      add(shared, partial, sums);
    }
  }

  // Those of the current stage.
  template <int kSums>
  __device__ __forceinline__ void add_packs_apart(float (&sums)[kSums]) const {
    float partial[kSums];
    GD_KEEP_LOOP
    for (int pack = 0; pack < lesser(packs_left_, kPacks); ++pack) {
      const Shared own = shared_by<1>(pack);
      auto w = read<1>(own, pack);
      start(w, pack, partial, false);
      cute::warpgroup_wait<0>();
      add(own, partial, sums);
    }
  }

  // Returns whether there is one. The last stage is kept, for the scales of x.
  __device__ __forceinline__ bool next_stage(bool holds_this) {
    if ((packs_left_ -= kPacks) <= 0) return false;
    if (holds_this) {
      reader_.advance();
    } else {
      cute::warpgroup_wait<0>();
      reader_.release();
    }
    reader_.await();
    return true;
  }

  __device__ __forceinline__ void finish(bool has_left_stage) const {
    cute::warpgroup_wait<0>();
    if (kHoldsStages && has_left_stage) reader_.release_previous();
  }

  __device__ __forceinline__ uint32_t scale(int pack, int col) const {
    return scales_.w.bits(staged_[reader_.slot()].w, pack, col, place_);
  }

  template <int kCount>
  __device__ __forceinline__ Shared shared_by(int first) const {
    Shared shared{};
    GD_UNROLL
    for (int col = 0; col < 2; ++col) {
      uint32_t& common = shared.scales[col];
      GD_UNROLL
      for (int i = 0; i < kCount; ++i) common = max(common, scale(first + i, col));
      if constexpr (!kIsInt4) {
        common = quant::common_scale(common);
        shared.magnitudes[col] = Lookup::magnitudes_under(common);
      }
    }
    return shared;
  }

  // For the current stage. A wgmma is the work of a whole warpgroup, so all its threads get the
  // same answer, and the lanes of a quad can share its packs out. Those past K are all zeros.
  __device__ __forceinline__ bool can_share(const Shared& shared) const {
    bool can = true;
    GD_UNROLL
    for (int first = 0; first < kPacks; first += 4) {
      const int pack = first + seat_.lane % 4;
      const auto halvings = [&](int col) { return shared.scales[col] - scale(pack, col); };
      // A larger scale wraps round.
      can &= (max(halvings(0), halvings(1)) <= quant::kMostHalvings) | (pack >= packs_left_);
    }
    return all_of_warpgroup(can, seat_);
  }

  // ldmatrix hands lane t of a quad word t of a pack: the very k that wgmma wants from it.
  template <int kCount>
  __device__ __forceinline__ Weights<kCount> read(const Shared& shared, int first) const {
    const int own = first + seat_.lane / 16 % kCount;
    uint32_t words[2][2];
    cute::SM75_U32x4_LDSM_N::copy(
        reader_.pack_at(seat_.consumer, seat_.warp * 16 + seat_.lane % 16, own), words[0][0],
        words[0][1], words[1][0], words[1][1]);
    Weights<kCount> w;
    GD_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      const int pack = i / 4, col = i % 2, half = i / 2 % 2;
      if constexpr (kIsInt4) {
        w.at[pack][i % 4] = lookup_(words[pack][col], half);
      } else {
        w.at[pack][i % 4] =
            lookup_(words[pack][col], half, shared.magnitudes[col], scale(first + pack, col));
      }
    }
    pin(w.at);
    return w;
  }

  // Starts kCount packs, whose first batch is given. Each of the others is looked up while the one
  // before it runs, and only the last is left running.
  template <int kCount, int kSums>
  __device__ __forceinline__ void start_all(const Shared& shared, int first, Batch batch,
                                            float (&partial)[kSums], bool adds) const {
    start(batch, first, partial, adds);
    GD_UNROLL
    for (int pack = first + kBatchPacks; pack < first + kCount; pack += kBatchPacks) {
      batch = read<kBatchPacks>(shared, pack);
      start(batch, pack, partial, true);
      cute::warpgroup_wait<1>();
    }
  }

  template <int kCount, int kSums>
  __device__ __forceinline__ void start(Weights<kCount>& w, int first, float (&partial)[kSums],
                                        bool adds) const {
    pin(w.at);
    cute::warpgroup_arrive();
    GD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      reader_.multiply(w.at[i], (first + i) * quant::kPack, partial, i > 0 || adds);
    }
    cute::warpgroup_commit_batch();
  }

  template <int kSums>
  __device__ __forceinline__ void add(const Shared& shared, float (&partial)[kSums],
                                      float (&sums)[kSums]) const {
    pin(partial);
    const float factors[] = {factor(shared.scales[0]), factor(shared.scales[1])};
    GD_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] += partial[i] * factors[i / 2 % 2];
    pin(sums);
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
  const Lookup lookup_;
  int packs_left_;  // from the current stage on
};

}  // namespace gemm_dispatch::hopper
