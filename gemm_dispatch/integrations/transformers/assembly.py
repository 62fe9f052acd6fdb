"""Makes a module's parameters of a checkpoint's matrices, one expert at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gemm_dispatch.formats import FORMATS, e8m0
from gemm_dispatch.integrations.transformers import packed
from gemm_dispatch.integrations.transformers.checkpoint import Header, Matrix, Read
from gemm_dispatch.integrations.transformers.layer import Weights, plain_weights, projection_names
from gemm_dispatch.integrations.transformers.linear import PackedLinear
from gemm_dispatch.integrations.transformers.placement import Layer
from gemm_dispatch.ops.layer_weights import join_experts
from gemm_dispatch.quant.checks import require_model_dtype
from gemm_dispatch.quant.config import WeightFormat
from gemm_dispatch.quant.pieces import Rows, place_rows
from gemm_dispatch.quant.storage import Layout, viewed
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.quant.weights import quantize


class Assembly(Protocol):
    """Once made, it has given the model the parameters to load into."""

    key: str
    """Of one of those parameters."""
    matrices: list[Matrix]
    leaves_bias: bool
    """Whether transformers is to load the matrices' biases."""

    def load(self, read: Read, device: Any) -> dict[str, Tensor]:
        """The parameters, by their names in the module."""


class Experts:
    def __init__(self, experts: Any, path: str, layer: Layer, wanted: WeightFormat | None) -> None:
        self.key, self._experts, self._layer = f"{path}.down_proj", experts, layer
        self.matrices = layer.every_matrix
        self.leaves_bias = experts.has_bias and None in layer.matrices["down_proj"]
        self._count, hidden, width = plain_weights(experts, "down_proj").shape
        self._shapes = dict.fromkeys(("gate_proj", "up_proj"), (width, hidden))
        self._shapes |= {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
        self._dtype = experts.down_proj.dtype

        self._joins = "gate_proj" in layer.matrices
        w2 = _format_of(layer.matrices["down_proj"].values())
        halves = (alike for name, alike in layer.matrices.items() if name != "down_proj")
        w13 = _format_of(matrix for alike in halves for matrix in alike.values())
        if w13 and layer.is_interleaved:
            raise ValueError(f"gemm_dispatch cannot part the quantised gate and up of {path}")
        first, second = w13 or wanted, w2 or wanted
        if first and second:
            for format in (first, second):
                require_model_dtype(format.name, self._dtype)
            is_padded = self._joins and w13 is not None
            packed.reserve_experts(experts, first[:2], second[:2], is_padded=is_padded)
        elif first or second:
            raise ValueError(
                f"only some projections of {path} are quantised; pass a format for the others"
            )

    def load(self, read: Read, device: Any) -> dict[str, Tensor]:
        experts, names = self._experts, projection_names(self._experts)
        has_biases = experts.has_bias and not self.leaves_bias
        stored = {
            own: torch.zeros_like(getattr(experts, own), device=device)
            for name in names
            for own in (*packed.names_of(experts, name), *[f"{name}_bias"] * has_biases)
        }
        for expert in range(self._count):
            w13, w2, *biases = self._read(read, expert, device, has_biases)
            for name, weights, bias in zip(names, (w13, w2), biases, strict=True):
                own = [stored[part][expert] for part in packed.names_of(experts, name)]
                if packed.is_packed(experts):
                    _store(own, packed.layout_of(experts, name), weights, self._dtype)
                else:
                    own[0].copy_(weights.mT if experts.is_transposed else weights)
                if has_biases:
                    stored[f"{name}_bias"][expert] = bias
        return stored

    def _read(self, read: Read, expert: int, device: Any, has_biases: bool) -> list[Any]:
        """One expert's `w13`, `w2` and their biases."""
        weights: dict[str, Any] = {}
        biases: dict[str, Any] = dict.fromkeys(self._shapes)
        for name, alike in self._layer.matrices.items():
            matrix, index = (alike[None], expert) if None in alike else (alike[expert], None)
            weights[name] = matrix.weights(read, self._shapes[name], index, device)
            if has_biases:
                biases[name] = _bias(matrix, read, self._shapes[name][0], device)
            elif not self.leaves_bias:
                _require_no_bias(matrix, read)
        if not self._joins:
            first, second = projection_names(self._experts)
            if self._layer.is_interleaved:
                weights[first] = torch.cat((weights[first][::2], weights[first][1::2]))
            return [weights[first], weights[second], biases[first], biases[second]]
        halves = "gate", "up", "down"
        joined = join_experts(
            *(weights[f"{name}_proj"][None] for name in halves),
            activation="silu" if self._experts.is_concatenated else "swiglu_oai",  # for the order
            **{f"{name}_bias": biases[f"{name}_proj"][None] for name in halves if has_biases},
        )
        return [None if tensor is None else tensor[0] for tensor in joined]


class Dense:
    """A `PackedLinear`; or else, where `linear` cannot stand in, the dequantised parameter."""

    def __init__(self, model: Any, key: str, matrices: list[Matrix]) -> None:
        path, _, self._name = key.rpartition(".")
        self.matrices, self._module = matrices, model.get_submodule(path)
        self.leaves_bias = getattr(self._module, "bias", None) is not None
        plain, format = getattr(self._module, self._name), _format_of(matrices)
        (n, k), self._dtype = plain.shape, plain.dtype
        self._shape, tied = (n // len(matrices), k), model.all_tied_weights_keys
        assert format
        self.is_packed = (
            type(self._module) is nn.Linear
            and key not in (*tied, *tied.values())
            and (len(matrices) == 1 or self._shape[0] % FORMATS[format.name].block_rows == 0)
        )
        if self.is_packed:
            self._module, self._name = PackedLinear(self._module), packed.LINEAR
            layout = Layout(format.name, format.group_size, n, k)
            packed.reserve(self._module, self._name, layout, self._dtype)
            model.set_submodule(path, self._module)
        self.key = f"{path}.{self._name}".lstrip(".")

    def load(self, read: Read, device: Any) -> dict[str, Tensor]:
        pieces: list[Any] = [m.weights(read, self._shape, None, device) for m in self.matrices]
        for matrix in () if self.leaves_bias else self.matrices:
            _require_no_bias(matrix, read)
        if not self.is_packed:
            return {self._name: torch.cat([piece.dequantize(self._dtype) for piece in pieces])}
        layout, n = packed.layout_of(self._module, self._name), self._shape[0]
        rows = [Rows(piece[None], 0, n, at * n) for at, piece in enumerate(pieces)]
        names = packed.names_of(self._module, self._name)
        stored = [torch.zeros_like(getattr(self._module, name), device=device) for name in names]
        _store(stored, layout, place_rows(rows, layout.n)[0], self._dtype)
        return dict(zip(names, stored, strict=True))


def require_whole(experts: Any, path: str, layer: Layer, headers: dict[str, Header]) -> None:
    """Every projection of every expert must be there, and like the others."""
    count, (first, second) = experts.down_proj.shape[0], projection_names(experts)
    has_halves = experts.has_gate and {"gate_proj", "up_proj"} & layer.matrices.keys()
    names = ["gate_proj", "up_proj", second] if has_halves else [first, second]
    if extra := layer.matrices.keys() - names:
        raise ValueError(f"the checkpoint has a {min(extra)} too many for {path}")
    for name in names:
        if not (alike := layer.matrices.get(name)):
            raise ValueError(f"the checkpoint lacks {path}.{name}")
        index, sample = next(iter(alike.items()))
        key = sample.keys["values"]
        if index is None:
            for role in sample.keys.keys() & {"values", "scales", "zero_points", "global_scales"}:
                key, shape = sample.keys[role], headers[sample.keys[role]].shape
                if shape[:1] != [count] and math.prod(shape) != 1:
                    raise ValueError(f"{key} must hold {count} experts, got the shape {shape}")
        elif odd := alike.keys() ^ set(range(count)):
            before, _, after = key.rpartition(f".{index}.")
            expert = min(odd, key=str)
            verb = "has no place for" if expert in alike else "needs"
            raise ValueError(f"the model has {count} experts, and {verb} {before}.{expert}.{after}")
        for matrix in alike.values():
            matrix.require_parts()
            for role in matrix.keys.keys() & sample.keys.keys():
                keys = matrix.keys[role], sample.keys[role]
                if headers[keys[0]][1:] != headers[keys[1]][1:]:
                    both = (f"{key} is {headers[key].dtype} {headers[key].shape}" for key in keys)
                    raise ValueError(", but ".join(both))


def _format_of(matrices: Iterable[Matrix]) -> WeightFormat | None:
    named = {m.format and m.format[:2]: m for m in matrices}
    first, *others = named.values()
    if others:
        raise ValueError(f"{first.name} and {others[0].name} make one GEMM, but differ in format")
    return first.format


def _store(stored: list[Tensor], layout: Layout, weights: Weights, dtype: torch.dtype) -> None:
    if not isinstance(weights, QuantizedTensor):
        weights = quantize(weights.to(dtype), layout.format, group_size=layout.group_size)
    for own, part in zip(viewed(stored, layout, dtype).parts, weights.parts, strict=True):
        is_widened = part.dtype == torch.uint8 and own.dtype == torch.float32
        own.copy_(e8m0.exactly(part) if is_widened else part)


def _bias(matrix: Matrix, read: Read, size: int, device: Any) -> Tensor:
    if "bias" not in matrix.keys:
        raise ValueError(f"the checkpoint lacks {matrix.name}.bias")
    if (bias := matrix.tensor(read, "bias", None, device)).shape != (size,):
        raise ValueError(f"{matrix.name}.bias must have shape [{size}], got {list(bias.shape)}")
    return bias


def _require_no_bias(matrix: Matrix, read: Read) -> None:
    """GPTQ's packers write zeros for a layer that has none."""
    if "bias" in matrix.keys and matrix.tensor(read, "bias", None, "cpu").any():
        raise ValueError(f"the model has no place for {matrix.keys['bias']}")
