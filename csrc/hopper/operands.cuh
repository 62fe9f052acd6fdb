// How operands lie in shared memory: the agreement between a loader and a mainloop.
#pragma once

#include "common/tile.h"
#include "hopper/ring.cuh"
#include "hopper/tilings.h"
#include "hopper/wgmma.cuh"
#include "quant/formats.h"

namespace gemm_dispatch::hopper {

// Where a thread sits among the consumers.
struct Seat {
  int consumer, warp, lane;
  int rank;  // of its block, in the cluster

  __device__ __forceinline__ int thread() const { return warp * 32 + lane; }

  // In a wide tile, this thread's first or second row.
  __device__ __forceinline__ int row(int which) const {
    return consumer * kSlab + warp * 16 + which * 8 + lane / 4;
  }

  // Where in the tile this thread's first or second column of one of its slabs is.
  template <class Tiling>
  __device__ __forceinline__ int col(int slab, int which) const {
    return (consumer * Tiling::kSlabs + slab) * kSlab + warp * 16 + which * 8 + lane / 4;
  }
};

// A consumer's threads meet at a barrier of its own. 0 is the block's, and CUTLASS's start at 8.
__device__ __forceinline__ bool all_of_warpgroup(bool holds, Seat seat) {
  uint32_t all;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.and.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(all)
      : "r"(uint32_t(holds)), "r"(1 + seat.consumer), "n"(kWarpgroup));
  return __all_sync(~0u, all);  // tells ptxas that lanes agree, which spares it registers
}

// CUDA's own type for one of CUTLASS's 16-bit floats.
template <class T>
using NativeOf = std::conditional_t<std::is_same_v<T, cutlass::half_t>, __half, __nv_bfloat16>;

// The element of x in a stage. T is the result's, and a plain operand's.
template <class T, Format kWeights>
using InputOf = std::conditional_t<quant::takes_fp8(kWeights), cutlass::float_e4m3_t,
                                   std::conditional_t<kWeights == Format::kInt8, int8_t, T>>;

template <class T, Format kStored, Major kWeights, class Tiling_>
struct Stages {
  using Tiling = Tiling_;
  using Result = T;
  using X = InputOf<T, kStored>;
  using W = std::conditional_t<quant::is_packed(kStored), uint8_t, X>;
  static constexpr Format kFormat = kStored;
  static constexpr Major kWeightsMajor = kWeights;
  // wgmma transposes only 16-bit operands.
  static constexpr Major kMmaMajor = sizeof(X) == 2 ? kWeights : Major::K;

  // The elements that hold so many of a column's weights.
  GD_HOST_DEVICE static constexpr int weight_elements(int k) {
    return quant::is_packed(kStored) ? quant::packed_bytes(kStored, k) : k;
  }

  // A swizzled copy is a stack of lines of at most 128 bytes, so a stage comes in slices of K.
  static constexpr int kLine = 128 / sizeof(X), kSlices = Tiling::kDepth / kLine;
  static constexpr int kWeightDepth = weight_elements(Tiling::kDepth);
  static constexpr int kWeightLine =
      kWeightDepth * sizeof(W) % 128 == 0 ? 128 / sizeof(W) : kWeightDepth;
  // A line of one or two of bf12's bales cannot be swizzled. One of 96 bytes does not need it.
  static constexpr bool kSwizzlesWeights = kWeightLine % quant::kBaleBytes != 0;
  static constexpr int kWeightSlices = kWeightDepth / kWeightLine;
  static constexpr int kWeightSlabs = Tiling::kCols / Tiling::kSlabCols;

  // Both are (row or column, k), swizzled. A narrow slab is followed by whatever comes next in the
  // stage, whose sums are never stored.
  using TransposedAtom =
      std::conditional_t<Tiling::kSlabCols == kSlab, gmma::Layout_MN_SW128_Atom<X>,
                         gmma::Layout_MN_SW64_Atom<X>>;
  using XLayout = decltype(cute::tile_to_shape(
      gmma::Layout_K_SW128_Atom<X>{}, cute::Shape<cute::Int<Tiling::kRows>, cute::Int<kLine>>{}));
  using WeightLayout = decltype(cute::tile_to_shape(
      std::conditional_t<kMmaMajor == Major::K, gmma::Layout_K_SW128_Atom<X>, TransposedAtom>{},
      cute::Shape<cute::Int<kSlab>, cute::Int<kLine>>{}, cute::GenRowMajor{}));

  struct alignas(1024) Stage {
    W w[kWeightSlabs][kWeightSlices][Tiling::kSlabCols * kWeightLine];
    X x[kSlices][Tiling::kRows * kLine];
  };

  Stage at[Tiling::kStages];
};

constexpr int kSumsPerUnit = 4;

// A consumer thread's share of a tile of `kUnits` row units. Of each unit of each slab it holds two
// rows of one column, then the same two rows of the column 8 further on. In a wide tile rows and
// columns change places, and a slab is half of the tile's columns.
template <class Tiling, int kUnits, class Sum = float>
struct Sums {
  static constexpr int kPerSlab = kUnits * kSumsPerUnit;

  Sum at[Tiling::kSlabs][kPerSlab] = {};

  __device__ __forceinline__ Sum* unit(int slab, int unit) {
    return at[slab] + unit * kSumsPerUnit;
  }

  // The units that both have.
  template <int kOthers>
  __device__ __forceinline__ void copy_from(const Sums<Tiling, kOthers>& other) {
    constexpr int kShared = lesser(kUnits, kOthers) * kSumsPerUnit;
    GD_UNROLL
    for (int i = 0; i < Tiling::kSlabs * kShared; ++i) {
      at[i / kShared][i % kShared] = other.at[i / kShared][i % kShared];
    }
  }
};

// What an epilogue gets, however few rows its tile has. A copy of it for each width would only
// take longer to compile.
template <class Tiling>
using TileSums = Sums<Tiling, Tiling::kUnits>;

}  // namespace gemm_dispatch::hopper
