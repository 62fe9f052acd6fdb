// Memory would stand idle while a layer sorts. So the sort has some more blocks, which have L2
// fetch scattered pieces of the weights that the first GEMM is about to read.
#pragma once

#include "moe/choices.h"

namespace gemm_dispatch::moe {

struct HeadStart {
  static constexpr int kPieceBytes = 8192;

  int64_t expert_stride;  // in bytes, a multiple of 16
  int expert_pieces;
  // So many are fetched from, chosen or not. If 0, the chosen ones are.
  int first_experts;
  int blocks, block_pieces;

#ifdef __CUDACC__
  // For one of its blocks, in the sort's `pass`-th launch.
  __device__ __forceinline__ void fetch(const char* weights, const Choices& choices, int pass,
                                        int block) const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x >= block_pieces) return;
    const unsigned draw = (pass * block_pieces + threadIdx.x) * blocks + block;
    const unsigned top_k = choices.shape.top_k, pair = draw % (choices.shape.tokens * top_k);
    const int expert =
        first_experts ? draw % first_experts : choices.expert(pair / top_k, pair % top_k);
    if (expert < 0) return;
    constexpr unsigned kGoldenRatio = 2654435769;  // its multiples seldom fall close together
    const int64_t piece = __umulhi(draw * kGoldenRatio, expert_pieces);
    const char* from = weights + expert * expert_stride + piece * kPieceBytes;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(kPieceBytes));
#endif
  }
#endif
};

}  // namespace gemm_dispatch::moe
