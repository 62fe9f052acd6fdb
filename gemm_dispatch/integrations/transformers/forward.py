"""The experts implementation: finds a module's weights, and runs its layer on them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gemm_dispatch.integrations.transformers.fp8 import fp8_weights
from gemm_dispatch.integrations.transformers.layer import (
    Weights,
    plain_weights,
    projection_names,
    run_experts,
)
from gemm_dispatch.integrations.transformers.packed import is_packed, packed_weights


# Nothing is kept between calls: sharding and offloading swap a module's weights around each.
def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    w13: Weights
    w2: Weights
    if is_packed(experts):
        w13, w2 = packed_weights(experts, hidden_states)
    else:
        first, second = projection_names(experts)
        w13, w2 = plain_weights(experts, first), plain_weights(experts, second)
    return run_experts(experts, w13, w2, hidden_states, top_k_index, top_k_weights)


def fp8_experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    w13, w2 = fp8_weights(experts, hidden_states.dtype)
    return run_experts(experts, w13, w2, hidden_states, top_k_index, top_k_weights)
