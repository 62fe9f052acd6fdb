// CuTe's wgmma for an element type and a width. Its own selectors would bring in 110,000 lines of
// sparse instructions and traits, which take each file that includes this ten seconds to parse.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
#include <cute/numeric/numeric_types.hpp>

// The widths that are no multiple of 32. This must come last, and the host's pass is spared it.
#ifdef __CUDA_ARCH__
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#endif

namespace gemm_dispatch::hopper {

namespace gmma = cute::SM90::GMMA;

// K for weights stored [N, K], MN for [K, N].
using gmma::Major;

template <class X, int kWidth, Major kWeights>
struct Wgmma;

#ifdef __CUDA_ARCH__
#define GD_WGMMA_16_BIT(width, X, types)                                                 \
  template <Major kWeights>                                                              \
  struct Wgmma<X, width, kWeights> {                                                     \
    using FromMemory = gmma::MMA_64x##width##x16_F32##types##_SS<kWeights, Major::K>;    \
    using FromRegisters = gmma::MMA_64x##width##x16_F32##types##_RS<Major::K, Major::K>; \
  };

#define GD_WGMMA_FLOATS(width)                                           \
  GD_WGMMA_16_BIT(width, cutlass::half_t, F16F16)                        \
  GD_WGMMA_16_BIT(width, cutlass::bfloat16_t, BF16BF16)                  \
  template <Major kWeights>                                              \
  struct Wgmma<cutlass::float_e4m3_t, width, kWeights> {                 \
    using FromMemory = gmma::MMA_64x##width##x32_F32E4M3E4M3_SS_TN<>;    \
    using FromRegisters = gmma::MMA_64x##width##x32_F32E4M3E4M3_RS_TN<>; \
  };

// The integer wgmma has only every other width.
#define GD_WGMMA(odd, even)                                       \
  GD_WGMMA_FLOATS(odd)                                            \
  GD_WGMMA_FLOATS(even)                                           \
  template <Major kWeights>                                       \
  struct Wgmma<int8_t, even, kWeights> {                          \
    using FromMemory = gmma::MMA_64x##even##x32_S32S8S8_SS_TN;    \
    using FromRegisters = gmma::MMA_64x##even##x32_S32S8S8_RS_TN; \
  };

// clang-format off
GD_WGMMA(  8,  16) GD_WGMMA( 24,  32) GD_WGMMA( 40,  48) GD_WGMMA( 56,  64)
GD_WGMMA( 72,  80) GD_WGMMA( 88,  96) GD_WGMMA(104, 112) GD_WGMMA(120, 128)
GD_WGMMA(136, 144) GD_WGMMA(152, 160) GD_WGMMA(168, 176) GD_WGMMA(184, 192)
GD_WGMMA(200, 208) GD_WGMMA(216, 224) GD_WGMMA(232, 240) GD_WGMMA(248, 256)
// clang-format on

#undef GD_WGMMA
#undef GD_WGMMA_FLOATS
#undef GD_WGMMA_16_BIT
#endif

}  // namespace gemm_dispatch::hopper
