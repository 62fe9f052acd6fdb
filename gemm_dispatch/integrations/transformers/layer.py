"""Computes what an experts module does, fused where its gate and activation are known."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from gemm_dispatch.integrations.transformers.gates import activate, fused_activation
from gemm_dispatch.ops.grouped import group_gemm
from gemm_dispatch.ops.layer import fused_moe
from gemm_dispatch.quant.tensor import QuantizedTensor

IMPLEMENTATION = "gemm_dispatch"

Weights = Tensor | QuantizedTensor
GateAndUp = tuple[QuantizedTensor, QuantizedTensor]
"""Halves of a `w13` without a bias, which have blocks of their own."""

_FP32_EXPONENT = 0x7F800000
_LEAST_PEAK = 2.0**-8
"""In an fp16 row that reaches this, subnormals err by 2^-17 of the row's largest value at most."""


def projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def plain_weights(experts: Any, name: str) -> Tensor:
    """As `[E, N, K]`."""
    weights: Tensor = getattr(experts, name)
    return weights.mT if experts.is_transposed else weights


def run_experts(
    experts: Any,
    w13: Weights | GateAndUp,
    w2: Weights,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """What `experts` computes, given its weights as `[E, N, K]`."""
    w13_bias = w2_bias = None
    if experts.has_bias:
        w13_bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        w2_bias = experts.down_proj_bias

    dtype = w2.dtype  # under autocast, the other arguments may have another
    hidden = hidden_states if hidden_states.dtype == dtype else hidden_states.to(dtype)
    weights = top_k_weights if top_k_weights.dtype == dtype else top_k_weights.float()

    inputs = w2, weights, top_k_index
    can_fuse = not isinstance(w13, tuple) and not _has_post_norm(experts)
    if can_fuse and (activation := fused_activation(experts)):
        result = fused_moe(
            hidden,
            cast("Weights", w13),
            *inputs,
            activation=activation,
            w13_bias=w13_bias,
            w2_bias=w2_bias,
            weights_on_input=_weighs_inputs(experts),
        )
    else:
        result = _unfused_moe(experts, hidden, w13, *inputs, w13_bias, w2_bias)
    return result if result.dtype == hidden_states.dtype else result.to(hidden_states.dtype)


def _has_post_norm(experts: Any) -> bool:
    # 5.17 lacks the flag, and a module is slow to report a missing attribute.
    return bool(experts.__dict__.get("has_post_expert_norm"))


def _weighs_inputs(experts: Any) -> bool:
    return "weights_on_input" in experts.__dict__


def _unfused_moe(
    experts: Any,
    hidden: Tensor,
    w13: Weights | GateAndUp,
    w2: Weights,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
) -> Tensor:
    """The module's own functions around `group_gemm`s, with no sync."""
    count, top_k = w2.shape[0], topk_ids.shape[1]
    is_absent = (topk_ids < 0) | (topk_ids >= count)
    ids, order = topk_ids.masked_fill(is_absent, count).flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(count, device=ids.device), right=True)

    x, weights = hidden[order // top_k], topk_weights.flatten()[order, None]
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    if _weighs_inputs(experts):
        x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
    if isinstance(w13, tuple):
        projected = torch.cat([group_gemm(x, half, offsets=ends) for half in w13], dim=1)
    else:
        projected = group_gemm(x, w13, offsets=ends, bias=w13_bias)
    x, ids = activate(experts, projected), ids.clamp(max=count - 1)

    if w2.dtype == torch.float16 and not _has_post_norm(experts):
        factors = _shrinking_factors(x, weights)
        rows = group_gemm((x * factors).half(), w2, offsets=ends) / factors
        rows = rows if w2_bias is None else rows + w2_bias[ids]
    else:
        rows = group_gemm(x.to(w2.dtype), w2, offsets=ends, bias=w2_bias)
    if _has_post_norm(experts):
        rows = experts._apply_post_expert_norm(rows, ids)

    terms = rows * weights
    by_token = torch.empty_like(terms).index_copy_(0, order, terms)
    by_token = by_token.view(*topk_ids.shape, w2.shape[1])
    return by_token.masked_fill_(is_absent[..., None], 0).sum(dim=1)


def _shrinking_factors(rows: Tensor, weights: Tensor) -> Tensor:
    """For each row, a power of two under which its product fits fp16 if its weighted term does."""
    # Half the weight leaves room for a product that the bias brings back within range.
    wanted = _power_of_two_below(weights) / 2
    least = _LEAST_PEAK / _power_of_two_below(rows.abs().amax(dim=1, keepdim=True))
    return torch.maximum(wanted, least).clamp(max=0.5)


def _power_of_two_below(x: Tensor) -> Tensor:
    return (x.float().view(torch.int32) & _FP32_EXPONENT).view(torch.float32)
