"""A layer's parameters as our operands, with no second copy."""

from __future__ import annotations

from typing import Any, NamedTuple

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
    """Each parameter keeps its name and memory, by expert, for vLLM to move and reload."""

    def __init__(self, layer: Any, scheme: Scheme) -> None:
        self._layer, self._scheme = layer, scheme
        self._layouts: dict[str, storage.Layout] = {}
        self._biases: list[str] = []
        self._addresses: list[int] = []

    def prepare(self) -> None:
        """After each load."""
        layer, format = self._layer, self._scheme.format
        if format and FORMATS[format].is_packed:
            self._layouts = {name: self._repack(name, format) for name in _PROJECTIONS}
        for name in [name for name in layer._parameters if "g_idx" in name]:
            delattr(layer, name)  # act-order's, which is off
        # GPTQ's method has biases whether or not the model does.
        biases = {f"{name}_bias": getattr(layer, f"{name}_bias", None) for name in _PROJECTIONS}
        self._biases = [
            name
            for name, bias in biases.items()
            if bias is not None and (layer.moe_config.has_bias or bias.any())
        ]
        self._addresses = []

    def values(self) -> list[Tensor]:
        return [self._parts(name)[0] for name in _PROJECTIONS]

    def operands(self) -> Operands:
        """A reload may prepare new parameters and then copy them to the old, so look again."""
        parameters = self._layer._parameters
        addresses = [each.data_ptr() for each in parameters.values() if each is not None]
        if addresses != self._addresses:
            biases = {name: parameters[name].data for name in self._biases}
            self._operands = Operands(self._view("w13"), self._view("w2"), biases)
            self._addresses = addresses
        return self._operands

    def _parts(self, projection: str) -> list[Tensor]:
        format, values, scales, _ = self._scheme
        names = (values, scales) if format else (values,)
        return [getattr(self._layer, f"{projection}_{name}") for name in names]

    def _view(self, projection: str) -> Tensor | QuantizedTensor:
        format, dtype = self._scheme.format, self._layer.params_dtype
        parts = [part.data for part in self._parts(projection)]
        if format is None:
            return parts[0]
        if self._layouts:
            return storage.viewed(parts, self._layouts[projection], dtype)
        return QuantizedTensor.from_checkpoint(format, *parts, dtype=dtype)

    def _repack(self, projection: str, format: str) -> storage.Layout:
        parts = self._parts(projection)
        values, scales = (
            p.data.mT if getattr(p, "is_transposed", False) else p.data for p in parts
        )
        group_size, dtype = self._scheme.group_size, self._layer.params_dtype
        packed = QuantizedTensor.from_checkpoint(
            format, values.contiguous(), scales, group_size=group_size, dtype=dtype
        )
        for part, stored in zip(parts, storage.as_stored(format, packed.parts), strict=True):
            part.data = part.data.view(-1).view(stored.dtype).view(stored.shape).copy_(stored)
        return storage.Layout(format, packed.group_size, *packed.shape[1:])
