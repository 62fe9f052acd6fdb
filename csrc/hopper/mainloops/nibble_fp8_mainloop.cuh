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

  struct Factors {
    float at[2];
  };

  // A batch as it is stored, by pack and column.
  struct Nibbles {
    uint32_t at[kBatchPacks][2];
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

  // A block is two batches. Each is looked up while the one before it runs, and fetched earlier
  // yet. Here and below, no wgmma is in flight where a loop over K closes. If one were, ptxas would
  // set its registers aside for the whole kernel, and for each width.
  template <int kSums>
  __device__ __forceinline__ void add_blocks(float (&sums)[kSums]) {
    float partial[kSums];
    Batch front = look_up({}, 0, fetch(0));
    Nibbles front_nibbles, back_nibbles = fetch(kBatchPacks);
    GD_KEEP_LOOP
    for (bool has_more = true; has_more;) {
      GD_UNROLL
      for (int first = 0; first < kPacks; first += kBlockPacks) {
        const int next = (first + kBlockPacks) % kPacks;
        const auto move_on = [&] {
          if (next == 0) has_more = next_stage(kHoldsStages);
          front_nibbles = fetch(next);
        };
        const StageReader<Stages> stage = reader_;
        const Shared shared = shared_by<1>(first);
        start(stage, front, first, partial, false);
        Batch back = look_up({}, 0, back_nibbles);
        if constexpr (kHoldsStages) move_on();
        start(stage, back, first + kBatchPacks, partial, true);
        if constexpr (!kHoldsStages) move_on();
        back_nibbles = fetch(next + kBatchPacks);
        cute::warpgroup_wait<1>();
        front = look_up({}, 0, front_nibbles);
        const Factors factors = factors_of(shared, &front);
        finish(next == 0 && has_more);
        add(factors, partial, sums);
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
      Batch batch = look_up(shared, 0, fetch(0));
      GD_KEEP_LOOP
      for (int stages = 1;; ++stages) {
        start_stage(shared, batch, partial);
        has_more = next_stage(kHoldsStages);
        if (!has_more || stages == kLongestChain) break;
        batch = look_up(shared, 0, fetch(0));
        if (!can_share(shared)) break;
        finish(true);
      }
      finish(has_more);
      add(factors_of(shared), partial, sums);
    }
  }

  // Those of the current stage.
  template <int kSums>
  __device__ __forceinline__ void add_packs_apart(float (&sums)[kSums]) const {
    float partial[kSums];
    GD_KEEP_LOOP
    for (int pack = 0; pack < lesser(packs_left_, kPacks); ++pack) {
      const Shared own = shared_by<1>(pack);
      auto w = look_up<1>(own, pack, fetch<1>(pack));
      start(reader_, w, pack, partial, false);
      cute::warpgroup_wait<0>();
      add(factors_of(own), partial, sums);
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
  template <int kCount = kBatchPacks>
  __device__ __forceinline__ Nibbles fetch(int first) const {
    const int own = first + seat_.lane / 16 % kCount;
    Nibbles words;
    cute::SM75_U32x4_LDSM_N::copy(
        reader_.pack_at(seat_.consumer, seat_.warp * 16 + seat_.lane % 16, own), words.at[0][0],
        words.at[0][1], words.at[1][0], words.at[1][1]);
    return words;
  }

  // Only mxfp4 heeds the scales, and so where in the stage these are.
  template <int kCount = kBatchPacks>
  __device__ __forceinline__ Weights<kCount> look_up(const Shared& shared, int first,
                                                     const Nibbles& words) const {
    Weights<kCount> w;
    GD_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      const int pack = i / 4, col = i % 2, half = i / 2 % 2;
      if constexpr (kIsInt4) {
        w.at[pack][i % 4] = lookup_(words.at[pack][col], half);
      } else {
        w.at[pack][i % 4] =
            lookup_(words.at[pack][col], half, shared.magnitudes[col], scale(first + pack, col));
      }
    }
    pin(w.at);
    return w;
  }

  // Its first batch is given. Each of the others is looked up while the one before it runs, and
  // only the last is left running.
  template <int kSums>
  __device__ __forceinline__ void start_stage(const Shared& shared, Batch batch,
                                              float (&partial)[kSums]) const {
    Nibbles words = fetch(kBatchPacks);
    start(reader_, batch, 0, partial, true);
    GD_UNROLL
    for (int pack = kBatchPacks; pack < kPacks; pack += kBatchPacks) {
      batch = look_up(shared, pack, words);
      if (pack + kBatchPacks < kPacks) words = fetch(pack + kBatchPacks);
      start(reader_, batch, pack, partial, true);
      cute::warpgroup_wait<1>();
    }
  }

  template <int kCount, int kSums>
  __device__ __forceinline__ static void start(const StageReader<Stages>& stage, Weights<kCount>& w,
                                               int first, float (&partial)[kSums], bool adds) {
    pin(w.at);
    cute::warpgroup_arrive();
    GD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      stage.multiply(w.at[i], (first + i) * quant::kPack, partial, i > 0 || adds);
    }
    cute::warpgroup_commit_batch();
  }

  template <int kSums>
  __device__ __forceinline__ static void add(const Factors& factors, float (&partial)[kSums],
                                             float (&sums)[kSums]) {
    pin(partial);
    GD_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] += partial[i] * factors.at[i / 2 % 2];
    pin(sums);
  }

  // ptxas would put the look-ups of `ready` off until after the wait, where nothing hides them. So
  // it too goes through the loop that rounds unusual scales, which multiplies it by 1.
  __device__ __forceinline__ Factors factors_of(const Shared& shared,
                                                Batch* ready = nullptr) const {
    Factors factors;
    GD_UNROLL
    for (int col = 0; col < 2; ++col) {
      if constexpr (kIsInt4) {
        factors.at[col] = scales_.w.value_of(shared.scales[col]);
      } else {
        factors.at[col] = decode_e8m0(shared.scales[col]) * (1 / quant::kMxfp4Gain);
      }
    }
    GD_KEEP_LOOP
    for (int left = kIsInt4 ? scales_.w.conversions() : 0; left > 0; --left) {
      for (float& factor : factors.at) factor = scales_.w.rounded(factor);
      if (!ready) continue;
      for (auto& pack : ready->at) {
        for (uint32_t& word : pack) word *= left;
      }
    }
    pin(factors.at);
    return factors;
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
