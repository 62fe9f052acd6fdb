"""Computes what an experts module does, fused where its gate and activation are known."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import activations
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.moe import _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from gemm_dispatch.ops.grouped import group_gemm
from gemm_dispatch.ops.layer import fused_moe
from gemm_dispatch.quant.tensor import QuantizedTensor

IMPLEMENTATION = "gemm_dispatch"

Weights = Tensor | QuantizedTensor

# By exact type, since a subclass may compute anything.
_GATED_ACTIVATIONS: dict[type, str] = {
    torch.nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
}
_FP8_GATE = FP8Experts._apply_gate
# All that it reads. Releases keep adding clamps and caps, each of which is off while unset.
_FP8_GATE_OPTIONS = _FP8_GATE.__code__.co_names
_GPT_OSS_GATE = GptOssExperts._apply_gate
_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = 1.702, 7.0


def projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def run_experts(
    experts: Any,
    w13: Weights,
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

    dtype = w13.dtype  # under autocast, the other arguments may have another
    hidden = hidden_states if hidden_states.dtype == dtype else hidden_states.to(dtype)
    weights = top_k_weights if top_k_weights.dtype == dtype else top_k_weights.float()

    inputs = hidden, w13, w2, weights, top_k_index
    if activation := _fused_activation(experts):
        result = fused_moe(*inputs, activation=activation, w13_bias=w13_bias, w2_bias=w2_bias)
    else:
        result = _unfused_moe(experts, *inputs, w13_bias, w2_bias)
    return result if result.dtype == hidden_states.dtype else result.to(hidden_states.dtype)


def _fused_activation(experts: Any) -> str | None:
    """The activation with which `fused_moe` computes what this module does, if there is one."""
    if _has_post_norm(experts):
        return None
    if not experts.has_gate:
        return "relu2" if type(experts.act_fn) is activations.ReLUSquaredActivation else None
    gate = _gate_of(experts)
    if gate is _default_apply_gate and experts.is_concatenated:
        return _GATED_ACTIVATIONS.get(type(experts.act_fn))
    if gate is _GPT_OSS_GATE and (experts.alpha, experts.limit) == (_GPT_OSS_ALPHA, _GPT_OSS_LIMIT):
        return "swiglu_oai"
    if gate is _FP8_GATE and not _has_fp8_gate_options(experts):
        return _GATED_ACTIVATIONS.get(type(experts.act_fn))
    return None


def _has_fp8_gate_options(experts: Any) -> bool:
    options = map(experts.__dict__.get, _FP8_GATE_OPTIONS)
    return any(option is not None and option is not False for option in options)


def _has_post_norm(experts: Any) -> bool:
    # 5.17 lacks the flag, and a module is slow to report a missing attribute.
    return bool(experts.__dict__.get("has_post_expert_norm"))


def _gate_of(experts: Any) -> object:
    return experts.__dict__.get("_apply_gate", type(experts)._apply_gate)


def _activate(experts: Any, projected: Tensor) -> Any:
    if not experts.has_gate:
        return experts.act_fn(projected)
    if _gate_of(experts) is _default_apply_gate and not experts.is_concatenated:
        return experts.act_fn(projected[:, ::2]) * projected[:, 1::2]  # the default takes halves
    return experts._apply_gate(projected)


def _unfused_moe(
    experts: Any,
    hidden: Tensor,
    w13: Weights,
    w2: Weights,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
) -> Tensor:
    """The module's own functions around two `group_gemm`s, with no sync."""
    count, top_k = w2.shape[0], topk_ids.shape[1]
    is_absent = (topk_ids < 0) | (topk_ids >= count)
    ids, order = topk_ids.masked_fill(is_absent, count).flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(count, device=ids.device), right=True)

    projected = group_gemm(hidden[order // top_k], w13, offsets=ends, bias=w13_bias)
    rows = group_gemm(_activate(experts, projected).to(w2.dtype), w2, offsets=ends, bias=w2_bias)
    if _has_post_norm(experts):
        rows = experts._apply_post_expert_norm(rows, ids.clamp(max=count - 1))

    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(*topk_ids.shape, w2.shape[1])
    weights = topk_weights.to(torch.promote_types(topk_weights.dtype, torch.float32))
    return (by_token * weights[..., None]).masked_fill_(is_absent[..., None], 0).sum(dim=1)
