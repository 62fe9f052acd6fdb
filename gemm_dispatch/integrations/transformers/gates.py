"""Tells which of `fused_moe`'s activations an experts module computes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers import activations
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.moe import _default_apply_gate
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.hy_v4.modeling_hy_v4 import HYV4Experts
from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLExperts
from transformers.models.openai_privacy_filter.modeling_openai_privacy_filter import (
    OpenAIPrivacyFilterExperts,
)
from transformers.models.step3p7.modeling_step3p7 import Step3p7Experts

from gemm_dispatch.activations import Activation

Fused = str | Activation | None

# By exact type, since a subclass may compute anything.
_FUNCTIONS: dict[type, str] = {
    torch.nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
}
# All else that it reads. Releases keep adding clamps and caps, each of which is off while unset.
_OTHER_FP8_OPTIONS = tuple(
    set(FP8Experts._apply_gate.__code__.co_names) - {"swiglu_alpha", "swiglu_limit", "limit"}
)


def fused_activation(experts: Any) -> Fused:
    if not experts.has_gate:
        return "relu2" if type(experts.act_fn) is activations.ReLUSquaredActivation else None
    gate = _gate_of(experts)
    if gate is _default_apply_gate:
        name = _function(experts)
        return _activation(name, "interleaved") if name and not experts.is_concatenated else name
    for known, read in _GATES:
        if gate is known:
            return read(experts)
    return None


def activate(experts: Any, projected: torch.Tensor) -> Any:
    """With the module's own functions."""
    if not experts.has_gate:
        return experts.act_fn(projected)
    if _gate_of(experts) is _default_apply_gate and not experts.is_concatenated:
        return experts.act_fn(projected[:, ::2]) * projected[:, 1::2]  # the default takes halves
    return experts._apply_gate(projected)


def _gate_of(experts: Any) -> Any:
    return experts.__dict__.get("_apply_gate", type(experts)._apply_gate)


def _function(experts: Any) -> str | None:
    function = experts.act_fn
    return "silu" if function is torch.nn.functional.silu else _FUNCTIONS.get(type(function))


def _clamped(function: str | None, limit: float | None) -> Fused:
    if function is None or limit in (None, math.inf):
        return function
    return _activation(function, limit=limit)


def _clamped_afterwards(experts: Any) -> Fused:
    function = _function(experts)
    if experts.limit in (None, math.inf):
        return function
    return _activation("silu_then_clamp", limit=experts.limit) if function == "silu" else None


def _fp8(experts: Any) -> Fused:
    options = map(experts.__dict__.get, _OTHER_FP8_OPTIONS)
    if any(option is not None and option is not False for option in options):
        return None
    if experts.swiglu_alpha is not None:
        return _oai("halves", experts.swiglu_alpha, experts.limit)
    return _clamped(_function(experts), experts.limit)


def _oai(gating: str, alpha: float, limit: float) -> Activation:
    return _activation("silu", gating, alpha, limit, offset=1)


def _activation(
    function: str,
    gating: str = "halves",
    alpha: float = 1,
    limit: float = math.inf,
    offset: int = 0,
) -> Activation:
    # torch.compile cannot trace the making of an `Activation`, so it guards on what goes in.
    made: Activation = _constant(function, gating, guard_scalar(alpha), guard_scalar(limit), offset)
    return made


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _constant(*fields: Any) -> Activation:
    return _cached(*fields)


_cached = functools.lru_cache(256)(Activation)
_GATES: tuple[tuple[object, Callable[[Any], Fused]], ...] = (
    (FP8Experts._apply_gate, _fp8),
    (GptOssExperts._apply_gate, lambda e: _oai("interleaved", e.alpha, e.limit)),
    (OpenAIPrivacyFilterExperts._apply_gate, lambda e: _oai("halves", e.alpha, e.limit)),
    (MiniMaxM3VLExperts._apply_gate, lambda e: _oai("halves", e.swiglu_alpha, e.swiglu_limit)),
    (DeepseekV4Experts._apply_gate, lambda e: _clamped(_function(e), e.limit)),
    (Glm5NextTextExperts._apply_gate, lambda e: _clamped("silu", e.swiglu_limit)),
    (HYV4Experts._apply_gate, lambda e: _clamped("silu", e.swiglu_limit)),
    (Step3p7Experts._apply_gate, _clamped_afterwards),
)
