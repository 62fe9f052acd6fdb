"""The padded layout that peers need: each expert's rows start on a multiple of the tile height."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Padding(NamedTuple):
    positions: Tensor
    """Where each real row goes."""
    tile_experts: Tensor
    """Each tile's expert, as int32."""


def pad(counts: Tensor, tile_rows: int) -> Padding:
    """Has no spare tiles, which flatters a peer: a server must allow for the worst routing."""
    sizes = counts.cpu().long()
    tiles = (sizes + tile_rows - 1) // tile_rows
    gaps = tiles * tile_rows - sizes
    shifts = (gaps.cumsum(0) - gaps).repeat_interleave(sizes)
    positions = torch.arange(len(shifts)) + shifts
    experts = torch.repeat_interleave(tiles).int()
    return Padding(positions.to(counts.device), experts.to(counts.device))


def roomy_rows(counts: Tensor) -> float:
    """A tile height that holds most experts' rows: their mean and two standard deviations."""
    mean = int(counts.sum()) / int(counts.count_nonzero())
    return mean + 2 * math.sqrt(mean)
