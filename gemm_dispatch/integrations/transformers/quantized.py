"""Quantises the experts of a loaded model in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.integrations.transformers.layer import IMPLEMENTATION, projection_names
from gemm_dispatch.quant import checks, codec
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.quant.weights import quantize

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def quantize_experts(model: nn.Module, format: str, *, group_size: int | None = None) -> None:
    """Replaces every expert's weights by `quantize`'s, and switches the model to gemm_dispatch.

    Biases, routers, shared experts and attention stay as they are. The model can still be moved
    and cast.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    checks.require_group_size(checks.format_named(format), group_size)
    layers: dict[str, Any] = {
        path: module for path, module in model.named_modules() if _is_experts(module)
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} has no experts that transformers can swap")
    for path, experts in layers.items():
        for name in projection_names(experts):
            _require_plain(f"{path}.{name}".lstrip("."), getattr(experts, name))

    if switch := getattr(model, "set_experts_implementation", None):
        switch(IMPLEMENTATION)
    for experts in layers.values():
        experts.config._experts_implementation = IMPLEMENTATION
        experts.register_forward_pre_hook(_require_our_implementation)
        for name in projection_names(experts):
            plain = getattr(experts, name)
            weights = quantize(
                plain.mT if experts.is_transposed else plain, format, group_size=group_size
            )
            delattr(experts, name)
            setattr(experts, name, QuantizedWeights(weights))


class QuantizedWeights(nn.Module):
    """Stands where a parameter did, and holds `[E, N, K]` weights in two buffers."""

    values: Tensor
    scales: Tensor

    def __init__(self, weights: QuantizedTensor) -> None:
        super().__init__()
        self.format, self.shape, self.dtype = weights.format, weights.shape, weights.dtype
        self.blocking = weights.group_size, weights.block_rows
        self.register_buffer("values", weights.values)
        self.register_buffer("scales", weights.scales)

    def tensor(self) -> QuantizedTensor:
        return QuantizedTensor(
            self.format, self.values, self.scales, self.shape, self.dtype, *self.blocking
        )

    def extra_repr(self) -> str:
        return f"{self.format}, shape={list(self.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedWeights:
        """Serves `to`, `cuda`, `half` and the like, which would cast fp8 values and fp32 scales."""

        def moved(tensor: Tensor) -> Tensor:
            return fn(tensor.view(_INTEGERS[tensor.element_size()])).view(tensor.dtype)

        dtype = fn(self.values.new_empty(0, dtype=self.dtype)).dtype
        checks.require_float_dtype(dtype)
        self.values, self.scales = moved(self.values), moved(self.scales)
        if FORMATS[self.format].bits == 4:
            self.scales = codec.as_nibble_scales(self.scales)
        if dtype != self.dtype:
            self.dtype, self.scales = dtype, self.tensor().to(dtype).scales
        return self


def _is_experts(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def _require_plain(name: str, weights: Any) -> None:
    if isinstance(weights, QuantizedWeights) or weights.dtype not in checks.FLOAT_DTYPES:
        raise ValueError(f"{name} is quantised already")
    if weights.is_meta or type(weights.data) is not Tensor:
        raise ValueError(f"{name} must be a plain tensor in memory, but is offloaded or sharded")


def _require_our_implementation(experts: Any, inputs: object) -> None:
    if (chosen := experts.config._experts_implementation) != IMPLEMENTATION:
        raise ValueError(
            f"experts from quantize_experts need experts_implementation={IMPLEMENTATION!r}, "
            f"got {chosen!r}"
        )
