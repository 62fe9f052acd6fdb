"""Importing this registers `experts_implementation="gemm_dispatch"` with transformers."""

from __future__ import annotations

from typing import Any

from torch import Tensor

try:
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
except ImportError as error:
    raise ImportError(
        f"{__name__} needs transformers 5.17 or newer, which the `transformers` extra installs: "
        f"{error}"
    ) from error

from gemm_dispatch.integrations.transformers.fp8 import fp8_weights
from gemm_dispatch.integrations.transformers.layer import (
    IMPLEMENTATION,
    Weights,
    plain_weights,
    projection_names,
    run_experts,
)
from gemm_dispatch.integrations.transformers.packed import is_packed, packed_weights
from gemm_dispatch.integrations.transformers.quantized import quantize_experts

__all__ = ["quantize_experts"]


# Nothing is kept between calls: sharding and offloading swap a module's weights around each.
def _experts_forward(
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


def _fp8_experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    w13, w2 = fp8_weights(experts, hidden_states.dtype)
    return run_experts(experts, w13, w2, hidden_states, top_k_index, top_k_weights)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _fp8_experts_forward)
