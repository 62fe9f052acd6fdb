"""What a quantised format is: its parts, their codec, and how a checkpoint holds them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.formats.groups import blocks
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES

MOST_PARTS = 4
FLOAT_SCALES = (torch.float32, torch.bfloat16, torch.float16)

Parts = Sequence[Tensor]
"""A tensor for each of a format's parts, in their order."""


class Part(NamedTuple):
    """One of a format's tensors. After the values, each has a row for each block of rows."""

    name: str
    dtypes: tuple[torch.dtype, ...]
    """`quantize` makes the first. uint8 stands for e8m0 too."""
    is_grouped: bool = True
    """Whether it has a column for each group along K, or just one."""
    is_by_column: bool = False
    """Whether it is stored as TMA fetches it: N contiguous, in whole 16-byte vectors."""

    def new(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if not self.is_by_column:
            return torch.empty(tuple(shape), dtype=dtype, device=device)
        *leading, n, groups = shape
        per_vector = VECTOR_BYTES // dtype.itemsize
        pitch = per_vector * blocks(n, per_vector)
        return torch.zeros((*leading, groups, pitch), dtype=dtype, device=device)[..., :n].mT

    def copied(self, tensor: Tensor) -> Tensor:
        return self.new(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)

    def laid_out(self, tensor: Tensor) -> Tensor:
        """`tensor`, copied only if it is not stored as it should be."""
        if not self.is_by_column:
            return tensor
        *leading, along_n, pitch = tensor.stride()
        steps = (*leading, pitch, int(tensor.storage_offset()))
        is_aligned = all(step * tensor.element_size() % VECTOR_BYTES == 0 for step in steps)
        return tensor if along_n == 1 and is_aligned else self.copied(tensor)


class Published(NamedTuple):
    parts: Parts
    shape: tuple[int, ...]
    group_size: int


class Format(ABC):
    """Weights `[..., N, K]`. The `torch` backend runs any; a compiled one lists those it takes."""

    name: str
    bits: int
    """Of a value."""
    parts: tuple[Part, ...]
    """The values, whose elements are bytes; the scales; and any others."""
    group_sizes: tuple[int, ...]
    """How many values along K may share a scale, the default first; 0 for all."""
    block_rows = 1
    """How many rows of the weights share a scale. Each row of activations has its own."""
    input_format: str | None = None
    """What activations are quantised to before they meet these weights; None if they stay."""
    half_dtypes: tuple[torch.dtype, ...] = HALF_DTYPES
    """Those that the tuned kernels take beside these weights."""
    is_packed = False
    """Whether a row of values has other than K elements."""
    zero_byte = 0
    """A byte of values that are all 0."""
    casts_scales = False
    """Whether the scales take the dtype that the weights are cast to."""
    is_rounded = False
    """Whether a GEMM rounds each weight to its activations' dtype, or else scales its sums."""
    has_power_scales = False
    """Whether `encode` rounds scales up to powers of two."""
    runs_as: str | None = None
    """Another format, whose kernels and timings serve for this one too."""
    variant_of: str | None = None
    """Another format with the same weights, which `input_format=` turns into this one."""

    @property
    def holds_activations(self) -> bool:
        return self.input_format == self.name

    @abstractmethod
    def encode(self, weights: Tensor, group_size: int, block_rows: int) -> Parts:
        """Rounds to the nearest. The parts may have any strides, and any dtype that holds them."""

    @abstractmethod
    def decode(
        self, parts: Parts, k: int, group_size: int, block_rows: int, dtype: torch.dtype
    ) -> Tensor:
        """What they stand for, contiguous."""

    def stored_size(self, k: int) -> int:
        """The elements in a row of values."""
        return k

    def scales_dtype(self, weights: torch.dtype) -> torch.dtype:
        """The one that `quantize` makes."""
        return self.parts[1].dtypes[0]

    def as_scales(self, factors: Tensor, weights: torch.dtype) -> Tensor:
        """The scales that come nearest to multiplying by `factors`."""
        return factors.to(self.scales_dtype(weights))

    def published_dtypes(self, part: Part) -> tuple[torch.dtype, ...]:
        return part.dtypes

    def read(
        self, parts: Parts, stated: tuple[int, ...] | None, group_size: int | None
    ) -> Published:
        """A checkpoint's tensors, and any `stated` shape. By default they are used in place."""
        shape, group_size = tuple(parts[0].shape), group_size or self.group_sizes[0]
        rows = "N" if self.block_rows == 1 else f"ceil(N / {self.block_rows})"
        expected = self.shapes(shape, group_size, self.block_rows)
        for part, tensor, sizes in list(zip(self.parts, parts, expected, strict=True))[1:]:
            cols = f"ceil(K / {group_size})" if part.is_grouped and group_size else "1"
            require_shape(part.name, tensor, f"[..., {rows}, {cols}]", sizes)
        return Published(parts, shape, group_size)

    @property
    def published_name(self) -> str:
        """That of its weights, whatever their activations are."""
        return self.variant_of or self.name

    @property
    def values_dtype(self) -> torch.dtype:
        return self.parts[0].dtypes[0]

    def shapes(
        self, shape: Sequence[int], group_size: int, block_rows: int
    ) -> list[tuple[int, ...]]:
        """Of each part."""
        *lead, k = shape
        row_blocks = *lead[:-1], *(blocks(rows, block_rows) for rows in lead[-1:])
        others = [(*row_blocks, blocks(k, group_size * part.is_grouped)) for part in self.parts[1:]]
        return [(*lead, self.stored_size(k)), *others]

    def label(self, group_size: int) -> str:
        if len(self.group_sizes) == 1:
            return self.name
        return f"{self.name} (groups of {group_size or 'a whole row'})"


def one_of(choices: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))


def require_shape(name: str, tensor: Tensor, dims: str, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        expected = one_of([str(list(shape)) for shape in dict.fromkeys(shapes)])
        raise ValueError(f"{name} must have shape {dims} = {expected}, got {list(tensor.shape)}")
