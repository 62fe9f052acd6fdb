"""Cuts rows into the groups that share a scale."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad


def blocks(size: int, block: int) -> int:
    """How many scales cover `size` values, `block` to each, or all to one if `block` is 0."""
    return (size + block - 1) // block if block else 1


def grouped(x: Tensor, group_size: int, padding: int = 0) -> Tensor:
    """`[..., K]` as `[..., groups, group_size]`, the last one padded. A size of 0 takes all K."""
    k = x.shape[-1]
    groups, size = blocks(k, group_size), group_size or max(k, 1)
    if groups * size != k:
        x = pad(x, (0, groups * size - k), value=padding)
    return torch.unflatten(x, -1, (groups, size))


def ungrouped(groups: Tensor, k: int) -> Tensor:
    return groups.flatten(-2)[..., :k]


def for_each_row(scales: Tensor, values: Tensor, block_rows: int) -> Tensor:
    """Scales that broadcast over the grouped values."""
    if block_rows > 1:
        scales = scales.repeat_interleave(block_rows, dim=-2)[..., : values.shape[-2], :]
    return scales[..., None]
