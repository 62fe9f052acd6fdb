// How operands lie in shared memory: the agreement between a loader and a mainloop.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // wgmma for every multiple of 8 rows
#include <cute/arch/mma_sm90.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "hopper/ring.cuh"
#include "hopper/tile.h"
#include "hopper/tilings.h"

namespace gemm_dispatch::hopper {

namespace gmma = cute::SM90::GMMA;

// K for weights stored [N, K], MN for [K, N].
using gmma::Major;

// Where a thread sits among the consumers.
struct Seat {
  int consumer, warp, lane;
  int rank;  // of its block, in the cluster

  __device__ __forceinline__ int thread() const { return warp * 32 + lane; }
};

template <class T, Major kWeights, class Tiling>
struct Stages {
  using Element = T;
  static constexpr Major kWeightsMajor = kWeights;
  static constexpr int kSlices = Tiling::kDepth / kSlab;  // a swizzled copy is at most 64 deep
  static constexpr int kWeightSlabs = Tiling::kCols / Tiling::kSlabCols;

  // Both are (row or column, k), swizzled. A narrow slab is followed by whatever comes next in the
  // stage, whose sums are never stored.
  using TransposedAtom =
      std::conditional_t<Tiling::kSlabCols == kSlab, gmma::Layout_MN_SW128_Atom<T>,
                         gmma::Layout_MN_SW64_Atom<T>>;
  using XLayout = decltype(cute::tile_to_shape(
      gmma::Layout_K_SW128_Atom<T>{}, cute::Shape<cute::Int<Tiling::kRows>, cute::Int<kSlab>>{}));
  using WeightLayout = decltype(cute::tile_to_shape(
      std::conditional_t<kWeights == Major::K, gmma::Layout_K_SW128_Atom<T>, TransposedAtom>{},
      cute::Shape<cute::Int<kSlab>, cute::Int<kSlab>>{}, cute::GenRowMajor{}));

  struct alignas(1024) Stage {
    T w[kWeightSlabs][kSlices][Tiling::kSlabCols * kSlab];
    T x[kSlices][Tiling::kRows * kSlab];
  };

  Stage at[Tiling::kStages];
};

// A consumer thread's share of a tile of `kUnits` row units. Of each unit of each slab it holds two
// rows of one column, then the same two rows of the column 8 further on.
template <class Tiling, int kUnits>
struct Sums {
  static constexpr int kPerUnit = 4, kPerSlab = kUnits * kPerUnit;

  float at[Tiling::kSlabs][kPerSlab] = {};

  __device__ __forceinline__ float* unit(int slab, int unit) { return at[slab] + unit * kPerUnit; }
};

}  // namespace gemm_dispatch::hopper
