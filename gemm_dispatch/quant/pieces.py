"""Cuts and joins weights `[E, N, K]`, plain or quantised, without changing any value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.quant.tensor import QuantizedTensor


class Rows(NamedTuple):
    """`size` rows of `source` from `start`, which go to every `step`th row from `to`.

    Rows that share scales must keep their places within a block, and have the block to themselves.
    """

    source: Tensor | QuantizedTensor
    start: int
    size: int
    to: int
    step: int = 1


def block_rows(weights: Tensor | QuantizedTensor) -> int:
    return weights.block_rows if isinstance(weights, QuantizedTensor) else 1


def stack(matrices: Sequence[Tensor | QuantizedTensor]) -> Tensor | QuantizedTensor:
    """Of matrices that are alike."""
    parts = [torch.stack(alike) for alike in zip(*map(_parts, matrices), strict=True)]
    return _like(matrices[0], parts, matrices[0].shape[-1])


def place_rows(pieces: Sequence[Rows], n: int) -> Tensor | QuantizedTensor:
    """`n` rows that are zero but for `pieces`, whose sources are alike."""
    first = pieces[0].source
    parts = _blank(first, n, first.shape[2])
    for source, start, count, to, step in (piece for piece in pieces if piece.size):
        for at, (part, own) in enumerate(zip(parts, _parts(source), strict=True)):
            block = block_rows(source) if at else 1
            taken = own[:, start // block : blocks(start + count, block)]
            part[:, to // block :: step][:, : taken.shape[1]] = taken
    return _like(first, parts, first.shape[2])


def take_columns(
    weights: Tensor | QuantizedTensor, start: int, stop: int, k: int
) -> Tensor | QuantizedTensor:
    """Those columns and then zeros, `k` in all. The cuts must not divide a group."""
    parts = _blank(weights, weights.shape[1], k)
    spans = zip(_widths(weights, 0), _widths(weights, start), _widths(weights, stop), strict=True)
    for part, own, (is_whole, first, end) in zip(parts, _parts(weights), spans, strict=True):
        taken = own if is_whole else own[..., first:end]  # a part with one column for any K
        part[..., : taken.shape[2]] = taken
    return _like(weights, parts, k)


def _parts(weights: Tensor | QuantizedTensor) -> list[Tensor]:
    """Values as bytes, since torch has few ops for fp8."""
    if isinstance(weights, Tensor):
        return [weights.detach()]
    return [weights.values.view(torch.uint8), *weights.parts[1:]]


def _shapes(like: Tensor | QuantizedTensor, n: int, k: int) -> list[tuple[int, ...]]:
    if isinstance(like, Tensor):
        return [(len(like), n, k)]
    return FORMATS[like.format].shapes((len(like), n, k), like.group_size, like.block_rows)


def _widths(like: Tensor | QuantizedTensor, k: int) -> list[int]:
    return [shape[-1] for shape in _shapes(like, 1, k)]


def _blank(like: Tensor | QuantizedTensor, n: int, k: int) -> list[Tensor]:
    """The `_parts` of zeros."""
    parts = [
        own.new_zeros(shape) for own, shape in zip(_parts(like), _shapes(like, n, k), strict=True)
    ]
    if isinstance(like, QuantizedTensor):
        parts[0].fill_(FORMATS[like.format].zero_byte)
    return parts


def _like(
    like: Tensor | QuantizedTensor, parts: Sequence[Tensor], k: int
) -> Tensor | QuantizedTensor:
    if isinstance(like, Tensor):
        return parts[0]
    return like.with_parts([parts[0].view(like.values.dtype), *parts[1:]], k=k)
