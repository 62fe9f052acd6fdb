"""A layer's parameters as our operands, with no second copy."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_dispatch import QuantizedTensor, quantize
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.integrations.engines.schemes import Scheme
from gemm_dispatch.quant import storage

PROJECTIONS = "w13", "w2"
_OWN_SCALES = "weight_exponents"


class Operands(NamedTuple):
    w13: Tensor | QuantizedTensor
    w2: Tensor | QuantizedTensor
    biases: dict[str, Tensor]


class Weights:
    """Each parameter keeps its name and address, by expert, for the engine to move and reload."""

    def __init__(self, layer: Any, scheme: Scheme, bias_name: str) -> None:
        self._layer, self.scheme, self._bias_name = layer, scheme, bias_name
        self._layouts: dict[str, storage.Layout] = {}
        self._moved: dict[tuple[str, int], Tensor] = {}
        """The memory of parameters that outgrew their own, or that were packed to free it."""
        self._biases: list[str] = []
        self._addresses: list[int] = []

    def prepare(self, has_bias: bool) -> None:
        """After each load."""
        for name in PROJECTIONS:
            if self.scheme.packed_as:
                self._pack(name, self.scheme.packed_as)
            elif self.scheme.weights:
                self._lay_out(name)
        # Some methods have biases whether or not the model does.
        self._biases = [
            name
            for name in PROJECTIONS
            if (bias := self._bias(name)) is not None and (has_bias or bias.any())
        ]
        self._addresses = []

    @property
    def is_repacked(self) -> bool:
        """Whether the parameters are no longer as the engine's loaders write them."""
        return bool(self._layouts or self._moved)

    def parts(self, projection: str) -> list[Tensor]:
        return [getattr(self._layer, f"{projection}_{name}") for name in self.scheme.names]

    def operands(self) -> Operands:
        """A reload may prepare new parameters and then copy them to the old, so look again."""
        parameters = self._layer._parameters
        addresses = [each.data_ptr() for each in parameters.values() if each is not None]
        if addresses != self._addresses:
            biases = {f"{name}_bias": self._bias(name).data for name in self._biases}
            self._operands = Operands(self._view("w13"), self._view("w2"), biases)
            self._addresses = addresses
        return self._operands

    def _bias(self, projection: str) -> Any:
        return getattr(self._layer, f"{projection}_{self._bias_name}", None)

    def _view(self, projection: str) -> Tensor | QuantizedTensor:
        parts = [part.data for part in self.parts(projection)]
        if self.scheme.packed_as:
            parts.append(getattr(self._layer, f"{projection}_{_OWN_SCALES}").data)
        if self._layouts:
            return storage.viewed(parts, self._layouts[projection], self._layer.params_dtype)
        return self._read(parts) if self.scheme.weights else parts[0]

    def _read(self, parts: list[Tensor]) -> QuantizedTensor:
        assert self.scheme.weights
        format, group_size, layout, _ = self.scheme.weights
        values, scales, *others = self.scheme.as_published(*parts)
        names = (part.name for part in FORMATS[format].parts[2:])
        extras: dict[str, Any] = dict(zip(names, others, strict=True))
        return QuantizedTensor.from_checkpoint(
            format,
            values,
            scales,
            group_size=group_size if len(FORMATS[format].group_sizes) > 1 else None,
            layout=layout,
            **extras,
        ).to(self._layer.params_dtype)

    def _lay_out(self, projection: str) -> None:
        parts = self.parts(projection)
        ours = self._read([part.data for part in parts])
        stored = list(ours.parts)
        if self.scheme.is_packed:
            stored = self._stored(projection, ours)
        for at, (part, tensor) in enumerate(zip(parts, stored, strict=True)):
            if tensor.data_ptr() == part.data_ptr():
                continue
            memory = part.data.view(-1).view(torch.uint8)
            if len(memory) < tensor.nbytes:
                memory = self._moved.setdefault((projection, at), memory.new_empty(tensor.nbytes))
            part.data = memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _pack(self, projection: str, format: str) -> None:
        (plain,) = self.parts(projection)
        stored = self._stored(projection, quantize(plain.data, format))
        plain.data, scales = (
            self._moved.setdefault((projection, at), tensor).copy_(tensor)
            for at, tensor in enumerate(stored)
        )
        setattr(self._layer, f"{projection}_{_OWN_SCALES}", torch.nn.Parameter(scales, False))

    def _stored(self, projection: str, ours: QuantizedTensor) -> list[Tensor]:
        self._layouts[projection] = storage.Layout(ours.format, ours.group_size, *ours.shape[1:])
        return storage.as_stored(ours.format, ours.parts)

    def received(self, values: Tensor, scales: Tensor | None) -> Tensor | QuantizedTensor:
        """Tokens as an all-to-all hands them over. See `travels_as_fp8`."""
        if scales is None:
            return values
        assert self.scheme.weights
        format, group_size, *_ = self.scheme.weights
        meaning = values.shape[-1], self._layer.params_dtype, group_size, 1
        return QuantizedTensor.of_parts(format, (values, scales), *meaning)
