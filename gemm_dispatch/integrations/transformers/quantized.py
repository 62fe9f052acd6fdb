"""Quantises the experts of a loaded model in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.integrations.transformers import packed
from gemm_dispatch.integrations.transformers.adapted import adapt
from gemm_dispatch.integrations.transformers.layer import IMPLEMENTATION, projection_names
from gemm_dispatch.integrations.transformers.pretrained import mark_configs
from gemm_dispatch.quant import checks, storage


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
    checks.require_group_size(spec, group_size)
    if isinstance(model, PreTrainedModel):
        adapt(model)
    layers = packed.experts_in(model)
    if not layers:
        raise ValueError(f"{type(model).__name__} has no experts that transformers can swap")
    for path, experts in layers.items():
        for name in projection_names(experts):
            _require_plain(f"{path}.{name}".lstrip("."), getattr(experts, name))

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


# Models pickled by 0.1.0 name the class and the hook below.
class QuantizedWeights(nn.Module):
    """Stands where a parameter did. It cannot reach its experts, so their hook converts them."""

    format: str
    shape: torch.Size
    blocking: tuple[int, int]
    values: Tensor
    scales: Tensor

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        if self.values.dtype == FORMATS[self.format].values_dtype:
            self.values, self.scales = storage.as_stored(self.format, (self.values, self.scales))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """As its experts will, so that a plain model cannot take them for missing."""
        path, dot, name = prefix[:-1].rpartition(".")
        _, scales_name = packed.part_names(name, self.format, self.blocking[0])
        destination[path + dot + name] = self.values
        destination[path + dot + scales_name] = self.scales

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}values" in state:
            values, scales = state[f"{prefix}values"], state[f"{prefix}scales"]
            stored = packed.migrated(prefix[:-1], values, scales, self.layout)
            state[f"{prefix}values"], state[f"{prefix}scales"] = stored
        super()._load_from_state_dict(state, prefix, *args)

    @property
    def layout(self) -> storage.Layout:
        return storage.Layout(self.format, self.blocking[0], self.shape[1], self.shape[2])


def _require_our_implementation(experts: Any, inputs: object) -> None:
    if not packed.is_packed(experts):
        _convert(experts)
    packed.require_our_implementation(experts, inputs)


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _convert(experts: Any) -> None:
    for name in projection_names(experts):
        old = getattr(experts, name)
        packed.hold(experts, name, old.layout, (old.values, old.scales))
    experts.register_load_state_dict_pre_hook(packed.require_same_format)
    mark_configs(experts)
