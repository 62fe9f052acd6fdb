"""A layer's parameters as our operands, with no second copy."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_dispatch import QuantizedTensor
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.integrations.vllm.schemes import Scheme
from gemm_dispatch.quant import storage

_PROJECTIONS = "w13", "w2"


class Operands(NamedTuple):
    w13: Tensor | QuantizedTensor
    w2: Tensor | QuantizedTensor
    biases: dict[str, Tensor]


class Weights:
    """All stay parameters of the layer, contiguous and by expert, for vLLM to move and reload."""

    def __init__(self, layer: Any, scheme: Scheme) -> None:
        self._layer, self._scheme = layer, scheme
        self._is_packed = scheme.format is not None and FORMATS[scheme.format].is_packed
        # Repacked ones get new names, so that code which expects vLLM's layout cannot misread them.
        parts = ("repacked", "repacked_scale") if self._is_packed else scheme[1:3]
        self._names = {
            w: [f"{w}_{part}" for part in parts[: 1 + bool(scheme.format)]] for w in _PROJECTIONS
        }
        self._layouts: dict[str, storage.Layout] = {}
        self._biases: list[str] = []
        self._addresses: list[int] = []

    def prepare(self) -> None:
        """After each load."""
        layer = self._layer
        for projection in _PROJECTIONS * self._is_packed:
            self._repack(projection)
        # GPTQ's method has biases whether or not the model does.
        biases = {f"{w}_bias": getattr(layer, f"{w}_bias", None) for w in _PROJECTIONS}
        self._biases = [
            name
            for name, bias in biases.items()
            if bias is not None and (layer.moe_config.has_bias or bias.any())
        ]
        for name in self._biases:
            bias = getattr(layer, name)
            bias.data = bias.data.to(layer.params_dtype)
        self._addresses = []

    def values(self) -> list[Tensor]:
        return [getattr(self._layer, names[0]) for names in self._names.values()]

    def operands(self) -> Operands:
        """A reload prepares new parameters and then copies them to the old, so look again."""
        parameters = self._layer._parameters
        addresses = [each.data_ptr() for each in parameters.values() if each is not None]
        if addresses != self._addresses:
            biases = {name: parameters[name].data for name in self._biases}
            self._operands = Operands(self._view("w13"), self._view("w2"), biases)
            self._addresses = addresses
        return self._operands

    def _view(self, projection: str) -> Tensor | QuantizedTensor:
        format, dtype = self._scheme.format, self._layer.params_dtype
        parts: list[Tensor] = [getattr(self._layer, name).data for name in self._names[projection]]
        if format is None:
            return parts[0]
        if self._is_packed:
            return storage.viewed(parts, self._layouts[projection], dtype)
        return QuantizedTensor.from_checkpoint(format, *parts, dtype=dtype)

    def _repack(self, projection: str) -> None:
        layer, (format, *names, group_size) = self._layer, self._scheme
        assert format is not None
        loaded = [getattr(layer, f"{projection}_{name}") for name in names]
        values, scales = (
            p.data.mT if getattr(p, "is_transposed", False) else p.data for p in loaded
        )
        packed = QuantizedTensor.from_checkpoint(
            format, values.contiguous(), scales, group_size=group_size, dtype=layer.params_dtype
        )
        self._layouts[projection] = storage.Layout(format, packed.group_size, *packed.shape[1:])
        for name in list(layer._parameters):
            if name.startswith(f"{projection}_") and name != f"{projection}_bias":
                delattr(layer, name)
        stored = storage.as_stored(format, packed.parts)
        for name, tensor in zip(self._names[projection], stored, strict=True):
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
