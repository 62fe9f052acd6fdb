// The router: each token's `top_k` experts and their weights, from its logits, in one launch.
#pragma once

#include "common/plan.h"

namespace gemm_dispatch::moe {

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// Strides are in elements. `logits` is [tokens, experts], and `bias` is [experts] or 0 for none.
// `weights` (fp32) and `ids` (int32) are contiguous [tokens, top_k]. Addresses and the stream are
// integers, so that this binds as it stands; it selects `device` itself.
//
// Needs tokens >= 1, experts <= 4096, `groups` dividing `experts`, 1 <= top_groups <= groups, and
// 0 <= top_k <= the experts in `top_groups` groups.
void route(uintptr_t logits, DType logits_dtype, int tokens, int experts, int64_t token_stride,
           int64_t expert_stride, uintptr_t bias, DType bias_dtype, int64_t bias_stride, int top_k,
           Scoring scoring, bool renormalize, int groups, int top_groups, float scale,
           uintptr_t weights, uintptr_t ids, int device, uintptr_t stream);

}  // namespace gemm_dispatch::moe
