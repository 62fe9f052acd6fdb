"""A vLLM layer's activation as ours."""

from __future__ import annotations

import math
from typing import Any

from gemm_dispatch import Activation
from gemm_dispatch.activations import ACTIVATIONS
from gemm_dispatch.integrations.engines.eligibility import activation
from gemm_dispatch.integrations.engines.schemes import Unsupported

_SWIGLUS = {
    "silu": ACTIVATIONS["silu"],
    "swigluoai": ACTIVATIONS["swiglu_oai"],
    "swigluoai_uninterleave": ACTIVATIONS["silu"],
    "swiglustep": Activation("silu_then_clamp", limit=7),
}
"""With the constants that they have unless the layer sets others."""
_OTHERS = {"gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2_no_mul": "relu2"}  # `relu2` has a gate
_CONSTANTS = {"swiglu_alpha": "alpha", "swiglu_limit": "limit", "swiglu_beta": "offset"}


def activation_of(layer: Any) -> Activation:
    name, config = layer.activation.value, layer.moe_config
    given = {}
    for option, constant in _CONSTANTS.items():
        values = {getattr(holder, option) for holder in (layer, config)} - {None}
        if len(values) > (name in _SWIGLUS):
            raise Unsupported(f"we have no {name} with {option} {' and '.join(map(str, values))}")
        if values:
            given[constant] = values.pop()

    if usual := _SWIGLUS.get(name):
        constants = {constant: getattr(usual, constant) for constant in _CONSTANTS.values()}
        return activation(usual.function, usual.gating, **constants | given)
    if name == "situ" and config.activation_situ_beta is not None:
        up_limit = config.activation_situ_linear_beta or math.inf
        return activation("situ", "halves", limit=config.activation_situ_beta, up_limit=up_limit)
    if name not in _OTHERS:
        raise Unsupported(f"we have no activation {name}")
    return ACTIVATIONS[_OTHERS[name]]
