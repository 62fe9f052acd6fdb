"""A checkpoint's tensors, gathered by the matrix that they make, and read as we hold one."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.quant.config import WeightFormat
from gemm_dispatch.quant.tensor import QuantizedTensor

_SUFFIXES = {
    "values": "weight weight_packed qweight blocks",
    "scales": "weight_scale_inv weight_scale scale_inv scales scale",
    "global_scales": "weight_scale_2 weight_global_scale",
    "zero_points": "weight_zero_point qzeros",
    "groups": "weight_g_idx g_idx",
    "shape": "weight_shape",
    "bias": "bias",
    "input_scales": "input_scale input_global_scale activation_scale",
    "input_zero_points": "input_zero_point",
    "smoothing": "pre_quant_scale",
}
_ROLES = {suffix: role for role, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# A module's tensors are `name.suffix`, and those of stacked experts are `name_proj_suffix`.
_KEY = re.compile(rf"(?:(.+)\.|(.+_proj)_)({'|'.join(_ROLES)})")
_PLAIN = ("F16", "BF16", "F32", "F64", "I64", "BOOL")
_IDLE_ZERO_POINTS = 0, 0x77777777, 0x88888888 - 2**32
"""What symmetric checkpoints hold: zeros, or GPTQ's words of the middle nibble, or of one less."""

Read = Callable[[str], Any]
"""From a key to its tensor, which indexing then fetches."""


class Header(NamedTuple):
    file: str
    dtype: str
    shape: list[int]


@dataclass
class Matrix:
    """One projection, or one for each expert if it is stacked."""

    name: str
    plain_key: str = ""
    """What its values would be called in a plain checkpoint."""
    keys: dict[str, str] = field(default_factory=dict)
    """By role."""
    is_quantized: bool = False
    is_transposed: bool = False
    format: WeightFormat | None = None

    def require_parts(self) -> None:
        parts = FORMATS[self.format.name].parts[1:] if self.format else ()
        if lost := next((part.name for part in parts if part.name not in self.keys), None):
            raise ValueError(
                f"the checkpoint lacks the {lost.replace('_', ' ')} of {self.keys['values']} "
                f"({' or '.join(_SUFFIXES[lost].split()[:2])})"
            )
        for role in {"smoothing", "global_scales"} - {part.name for part in parts}:
            if role in self.keys:
                raise ValueError(f"gemm_dispatch cannot apply {self.keys[role]}")

    def tensor(self, read: Read, role: str, expert: int | None, device: Any) -> Tensor:
        """`expert` picks one of a stack, whose scales may be one for all."""
        stored = read(self.keys[role])
        is_stacked = expert is not None and stored.get_shape()[:1] not in ([], [1])
        tensor: Tensor = (stored[expert] if is_stacked else stored[...]).to(device)
        return tensor.mT if self.is_transposed and tensor.dim() == 2 else tensor

    def weights(
        self, read: Read, shape: tuple[int, int], expert: int | None, device: Any
    ) -> Tensor | QuantizedTensor:
        fetch = functools.partial(self.tensor, read, expert=expert, device=device)
        try:
            weights = self._quantized(fetch, self.format, shape) if self.format else fetch("values")
            if weights.shape != shape:
                raise ValueError(f"it must be {list(shape)}, got {list(weights.shape)}")
        except (TypeError, ValueError, IndexError, SafetensorError) as error:
            kind = self.format.name if self.format else "plain"
            raise ValueError(f"cannot read {self.name} as {kind} weights: {error}") from None
        return weights

    def _quantized(
        self, fetch: Callable[[str], Tensor], format: WeightFormat, shape: tuple[int, int]
    ) -> QuantizedTensor:
        parts = {part.name: fetch(part.name) for part in FORMATS[format.name].parts}
        values, scales = parts.pop("values"), parts.pop("scales")
        is_mxfp4 = FORMATS[format.name].published_name == "mxfp4"
        if is_mxfp4 and values.dtype == torch.int8:  # DeepSeek V4's
            values = values.view(torch.uint8)
        if format.name == "int8" and values.dtype == torch.int32:  # four to a word, from 0 up
            values = (values.view(torch.uint8) ^ 0x80).view(torch.int8)[:, : shape[1]]
        if scales.dim() == 4:  # ModelOpt's blocks
            scales = scales[:, 0, :, 0]
        # `from_checkpoint` would spread two over the halves of any matrix.
        of_rows = scales if format.name in ("fp8", "int8") else parts.get("global_scales")
        counts = {1, shape[0], 2 if "gate_up" in self.name else 1}
        if of_rows is not None and of_rows.numel() not in counts:
            raise ValueError(f"it has {shape[0]} rows, and scales of shape {list(of_rows.shape)}")
        if self.keys.get("global_scales", "").endswith("weight_global_scale"):
            parts["global_scales"] = parts["global_scales"].float().reciprocal()
        weights = QuantizedTensor.from_checkpoint(
            format.name,
            values,
            scales,
            weight_shape=shape,
            group_size=format.group_size,
            dtype=None,
            layout=format.layout,
            input_format=None,
            **parts,
        )
        if "zero_points" in self.keys and "zero_points" not in parts:
            _require_symmetric(fetch("zero_points"))
        if "groups" in self.keys:
            _require_in_order(fetch("groups"), format.group_size or shape[1])
        return weights


def read_headers(files: Sequence[str]) -> dict[str, Header]:
    headers = {}
    for file in files:
        with _opened(file) as tensors:
            for key in tensors.keys():  # noqa: SIM118
                stored = tensors.get_slice(key)
                headers[key] = Header(file, stored.get_dtype(), stored.get_shape())
    return headers


def matrices_in(headers: dict[str, Header]) -> list[Matrix]:
    """A tensor with a name of any other kind counts as a matrix's values."""
    matrices: dict[str, Matrix] = {}
    for key, header in headers.items():
        match = _KEY.fullmatch(key)
        name, role = (match[1] or match[2], _ROLES[match[3]]) if match else (key, "values")
        matrix = matrices.setdefault(name, Matrix(name))
        matrix.keys[role] = key
        if role == "values":
            matrix.plain_key = f"{name}.weight" if match and match[1] else name
            matrix.is_quantized = header.dtype not in _PLAIN
    return [matrix for matrix in matrices.values() if matrix.plain_key]


@contextlib.contextmanager
def reading(headers: dict[str, Header]) -> Iterator[Read]:
    """The files are mapped only meanwhile, so their pages do not pile up in the process."""
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda file: stack.enter_context(_opened(file)))
        yield lambda key: opened(headers[key].file).get_slice(key)
        opened.cache_clear()


def _opened(file: str) -> Any:
    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated, or is no safetensors file: {error}") from None


def _require_symmetric(zero_points: Tensor) -> None:
    numbers = zero_points.cpu().double()
    if not any((numbers == idle).all() for idle in _IDLE_ZERO_POINTS):
        raise ValueError("it has zero points, but the config makes its layer's weights symmetric")


def _require_in_order(groups: Tensor, group_size: int) -> None:
    in_order = torch.arange(len(groups), device=groups.device) // group_size
    if not (groups == in_order).all() and not (groups == -1).all():  # -1 is "never set"
        raise ValueError("its g_idx reorders the columns, and gemm_dispatch runs no act-order")
