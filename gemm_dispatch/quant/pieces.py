"""Cuts and joins weights `[E, N, K]`, plain or quantised, without changing any value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.quant import codec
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
    first = matrices[0]
    values, scales = zip(*map(_parts, matrices), strict=True)
    if isinstance(first, Tensor):
        return torch.stack(values)
    return _like(first, torch.stack(values), torch.stack(scales), first.shape[-1])


def place_rows(pieces: Sequence[Rows], n: int) -> Tensor | QuantizedTensor:
    """`n` rows that are zero but for `pieces`, whose sources are alike."""
    first = pieces[0].source
    values, scales = _blank(first, n, first.shape[2])
    for source, start, count, to, step in pieces:
        own_values, own_scales = _parts(source)
        values[:, to::step][:, :count] = own_values[:, start : start + count]
        if scales is not None and own_scales is not None and count:
            block = block_rows(source)
            taken = own_scales[:, start // block : blocks(start + count, block)]
            scales[:, to // block :: step][:, : taken.shape[1]] = taken
    return _like(first, values, scales, first.shape[2])


def take_columns(
    weights: Tensor | QuantizedTensor, start: int, stop: int, k: int
) -> Tensor | QuantizedTensor:
    """Those columns and then zeros, `k` in all. The cuts must not divide a group."""
    values, scales = _blank(weights, weights.shape[1], k)
    own_values, own_scales = _parts(weights)
    taken = own_values[..., _stored_size(weights, start) : _stored_size(weights, stop)]
    values[..., : taken.shape[2]] = taken
    if isinstance(weights, QuantizedTensor) and scales is not None and own_scales is not None:
        size = weights.group_size
        taken = own_scales[..., blocks(start, size) : blocks(stop, size)] if size else own_scales
        scales[..., : taken.shape[2]] = taken
    return _like(weights, values, scales, k)


def _parts(weights: Tensor | QuantizedTensor) -> tuple[Tensor, Tensor | None]:
    """Values as bytes, since torch has few ops for fp8."""
    if isinstance(weights, Tensor):
        return weights.detach(), None
    return weights.values.view(torch.uint8), weights.scales


def _stored_size(weights: Tensor | QuantizedTensor, k: int) -> int:
    is_packed = isinstance(weights, QuantizedTensor) and FORMATS[weights.format].bits == 4
    return codec.packed_size(k) if is_packed else k


def _blank(like: Tensor | QuantizedTensor, n: int, k: int) -> tuple[Tensor, Tensor | None]:
    """The `_parts` of zeros."""
    shape = len(like), n, _stored_size(like, k)
    if isinstance(like, Tensor):
        return like.new_zeros(shape), None
    values = like.values.new_full(shape, FORMATS[like.format].zero_byte, dtype=torch.uint8)
    scales_shape = len(like), blocks(n, like.block_rows), blocks(k, like.group_size)
    return values, like.scales.new_zeros(scales_shape)


def _like(
    like: Tensor | QuantizedTensor, values: Tensor, scales: Tensor | None, k: int
) -> Tensor | QuantizedTensor:
    if isinstance(like, Tensor) or scales is None:
        return values
    format = FORMATS[like.format]
    scales = codec.copy_nibble_scales(scales) if format.bits == 4 else scales
    values, blocking = values.view(format.values_dtype), (like.group_size, like.block_rows)
    return QuantizedTensor(like.format, values, scales, (k,), like.dtype, *blocking)
