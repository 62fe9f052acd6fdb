// 4-bit weights. A consumer widens 64 k of a slab into registers, and wgmma reads them from there
// while the next 64 are being widened.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "hopper/stage_reader.cuh"
#include "hopper/weights.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::hopper {

// Stored with N contiguous, so that TMA can fetch them. A tile's come as two boxes of (group,
// column): its gates' and its ups' if those lie apart, else its left half's and its right's.
template <class Stages, class Columns>
class GroupScales {
  using Tiling = typename Stages::Tiling;

 public:
  using Bits = std::conditional_t<Stages::kFormat == Format::kMxfp4, uint8_t, uint16_t>;
  static constexpr int kLanes = 0, kBoxCols = Tiling::kCols / 2;
  static constexpr int kPacks = Tiling::kDepth / quant::kPack;

  struct alignas(128) Stage {
    Bits boxes[2][kPacks * kBoxCols];
  };

  GroupScales(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : columns_(columns),
        groups_per_step_(Tiling::kDepth / shape.w_quantization.group_size),
        pack_shift_(shape.w_quantization.group_size / quant::kPack / 2),
        are_half_(shape.w_quantization.scales_dtype == DType::kFloat16) {
    const Strides& strides = shape.w_quantization.scales;
    const int groups = ceil_div(shape.k, shape.w_quantization.group_size);
    map_ = tensor_map(operands.w_scales, sizeof(Bits),
                      {{shape.n, 1, kBoxCols},
                       {groups, strides.col, groups_per_step_},
                       {shape.groups, strides.group, 1}},
                      Box::kPacked);
  }

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&map_);
  }

  __device__ __forceinline__ void load(const Tile& tile, int step, Stage& stage,
                                       cutlass::arch::ClusterTransactionBarrier& barrier) const {
    barrier.expect_transaction(groups_per_step_ * Tiling::kCols * sizeof(Bits));
    GD_UNROLL
    for (int box = 0; box < 2; ++box) {
      const int col = columns_.source(tile.first_col + box * (lie_apart() ? 8 : kBoxCols));
      cute::SM90_TMA_LOAD_3D::copy(&map_, reinterpret_cast<uint64_t*>(&barrier), kCachePolicy,
                                   stage.boxes[box], col, step * groups_per_step_, tile.group);
    }
  }

  // Where a stage has the first scale of one of the tile's columns.
  __device__ __forceinline__ int place_of(int col) const {
    const int box = lie_apart() ? col / 8 % 2 : col / kBoxCols;
    const int first = lie_apart() ? 8 * box : kBoxCols * box;
    return box * kPacks * kBoxCols + columns_.source(col) - columns_.source(first);
  }

  // A scale for each pack of the stage, and each column in `places`.
  template <class T, int kCols>
  __device__ __forceinline__ void read(const Stage& stage, const int (&places)[kCols],
                                       quant::Pair<T> (&scales)[kPacks][kCols]) const {
    const auto read_as = [&](auto convert) {
      GD_UNROLL
      for (int i = 0; i < kPacks * kCols; ++i) {
        const int group = sizeof(Bits) == 1 ? i / kCols : i / kCols >> pack_shift_;
        scales[i / kCols][i % kCols] =
            convert(stage.boxes[0][group * kBoxCols + places[i % kCols]]);
      }
    };
    constexpr bool kIsHalf = std::is_same_v<T, __half>;
    if constexpr (sizeof(Bits) == 1) {
      read_as([](Bits bits) { return quant::pair_of<T>(quant::from_e8m0(bits)); });
    } else if (are_half_ == kIsHalf) {
      read_as([](Bits bits) {
        return quant::Pair<T>(quant::bit_cast<T>(bits), quant::bit_cast<T>(bits));
      });
    } else {
      using Other = std::conditional_t<kIsHalf, __nv_bfloat16, __half>;
      read_as([](Bits bits) { return quant::pair_of<T>(to_float(quant::bit_cast<Other>(bits))); });
    }
  }

 private:
  __device__ __forceinline__ bool lie_apart() const { return columns_.source(8) > 8; }

  CUtensorMap map_;
  Columns columns_;
  int groups_per_step_, pack_shift_;
  bool are_half_;
};

template <class Stages, class Columns>
class NibbleMainloop {
  using Tiling = typename Stages::Tiling;
  using T = std::conditional_t<std::is_same_v<typename Stages::X, cutlass::half_t>, __half,
                               __nv_bfloat16>;
  static_assert(Stages::kWeightSlices == 1 && Tiling::kSlabCols == kSlab);

 public:
  using Scales = GroupScales<Stages, Columns>;
  static constexpr bool kHasPartialSums = true;

  __device__ __forceinline__ NibbleMainloop(StageReader<Stages> reader, const Scales& scales,
                                            const typename Scales::Stage* staged, Seat seat)
      : reader_(reader), scales_(scales), staged_(staged), seat_(seat) {
    GD_UNROLL
    for (int i = 0; i < kCols; ++i) places_[i] = scales.place_of(seat.col<Tiling>(i / 2, i % 2));
  }

  template <class Sums>
  __device__ __forceinline__ void accumulate(int steps, Sums& sums) {
    pin(sums.at);
    GD_KEEP_LOOP
    for (int step = 0; step < steps; ++step) {
      reader_.await();
      uint32_t words[kPacks][kCols];
      quant::Pair<T> scales[kPacks][kCols];
      read_words(words);
      scales_.template read<T>(staged_[reader_.slot()], places_, scales);

      GD_UNROLL
      for (int batch = 0; batch < kPacks / 2 * Tiling::kSlabs; ++batch) {
        const int slab = batch % Tiling::kSlabs, first_pack = batch / Tiling::kSlabs * 2;
        uint32_t widened[4][4];
        GD_UNROLL
        for (int i = 0; i < 16; ++i) {
          const int pack = first_pack + i / 8, col = 2 * slab + i % 2;
          widened[i / 4][i % 4] =
              quant::widen<T, Stages::kFormat>(words[pack][col], i / 2 % 4, scales[pack][col]);
        }
        pin(widened);
        cute::warpgroup_arrive();
        GD_UNROLL
        for (int i = 0; i < 4; ++i) {
          reader_.multiply(widened[i], first_pack * quant::kPack + 16 * i, sums.at[slab]);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
      }
      cute::warpgroup_wait<0>();
      reader_.release();
    }
    pin(sums.at);
  }

 private:
  static constexpr int kPacks = Scales::kPacks, kCols = 2 * Tiling::kSlabs;  // of one thread

  // ldmatrix hands lane t of a quad word t of a pack: the very k that wgmma wants from it.
  __device__ __forceinline__ void read_words(uint32_t (&words)[kPacks][kCols]) const {
    const int line = seat_.warp * 16 + seat_.lane % 16, swizzle = line % 8 * kPacks / 8;
    GD_UNROLL
    for (int i = 0; i < kPacks / 2 * Tiling::kSlabs; ++i) {
      const int slab = i % Tiling::kSlabs, pack = i / Tiling::kSlabs * 2;
      const auto* packs = reinterpret_cast<const cute::uint128_t*>(
          reader_.stage().w[seat_.consumer * Tiling::kSlabs + slab][0]);
      cute::SM75_U32x4_LDSM_N::copy(packs[line * kPacks + ((pack + seat_.lane / 16) ^ swizzle)],
                                    words[pack][2 * slab], words[pack][2 * slab + 1],
                                    words[pack + 1][2 * slab], words[pack + 1][2 * slab + 1]);
    }
  }

  StageReader<Stages> reader_;
  const Scales& scales_;
  const typename Scales::Stage* const staged_;
  const Seat seat_;
  int places_[kCols];
};

}  // namespace gemm_dispatch::hopper
