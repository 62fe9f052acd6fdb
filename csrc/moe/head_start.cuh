// Memory would stand idle while a layer sorts. So the sort has some more blocks, which have L2
// fetch scattered pieces of the weights that the first GEMM is about to read.
#pragma once

#include "moe/steps.h"

namespace gemm_dispatch::moe {

// For one of those blocks, in the sort's `pass`-th launch.
__device__ __forceinline__ void give_head_start(const HeadStart& plan, const char* weights,
                                                const Choices& choices, int pass, int block) {
#if __CUDA_ARCH__ >= 900
  constexpr int kPieceBytes = HeadStart::kPieceBytes;
  if (threadIdx.x >= plan.block_pieces) return;
  const unsigned draw = (pass * plan.block_pieces + threadIdx.x) * plan.blocks + block;
  const unsigned top_k = choices.shape.top_k, pair = draw % (choices.shape.tokens * top_k);
  const int expert =
      plan.first_experts ? draw % plan.first_experts : choices.expert(pair / top_k, pair % top_k);
  if (expert < 0) return;
  constexpr unsigned kGoldenRatio = 2654435769;  // its multiples seldom fall close together
  const int64_t piece = __umulhi(draw * kGoldenRatio, plan.expert_pieces);
  const char* from = weights + expert * plan.expert_stride + piece * kPieceBytes;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(kPieceBytes));
#endif
}

}  // namespace gemm_dispatch::moe
