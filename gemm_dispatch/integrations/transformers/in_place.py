"""Quantises the experts of a loaded model in place."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from gemm_dispatch.integrations.transformers import packed
from gemm_dispatch.integrations.transformers.adapted import adapt
from gemm_dispatch.integrations.transformers.layer import IMPLEMENTATION, projection_names
from gemm_dispatch.integrations.transformers.pretrained import mark_configs
from gemm_dispatch.quant import checks


def quantize_experts(
    model: nn.Module, format: str, *, group_size: int | None = None, input_format: str | None = None
) -> None:
    """Replaces every expert's weights by `quantize`'s, and switches the model to gemm_dispatch.

    Biases, routers, shared experts and attention stay as they are. The model can still be moved,
    cast and saved.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    spec = checks.format_named(format, input_format)
    group_size = checks.group_size_for(spec, group_size)
    if isinstance(model, PreTrainedModel):
        adapt(model)
    layers = packed.experts_in(model)
    if not layers:
        raise ValueError(f"{type(model).__name__} has no experts that transformers can swap")
    for path, experts in layers.items():
        for name in projection_names(experts):
            _require_plain(f"{path}.{name}".lstrip("."), getattr(experts, name))
            checks.require_model_dtype(spec.name, getattr(experts, name).dtype)

    if switch := getattr(model, "set_experts_implementation", None):
        switch(IMPLEMENTATION)
    for experts in layers.values():
        experts.config._experts_implementation = IMPLEMENTATION
        packed.pack(experts, spec.name, group_size)
    mark_configs(model)


def _require_plain(name: str, weights: Any) -> None:
    if not isinstance(weights, Tensor) or weights.dtype not in checks.FLOAT_DTYPES:
        raise ValueError(f"{name} is quantised already")
    if weights.is_meta or type(weights.data) is not Tensor:
        raise ValueError(f"{name} must be a plain tensor in memory, but is offloaded or sharded")
