"""Cuts large weights into slices, so that converting them needs little memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from gemm_dispatch.formats.groups import blocks

# A processor is several times faster within its cache, and a GPU with few launches.
CPU_ELEMENTS, GPU_ELEMENTS = 2**20, 2**25

Index = tuple[int | slice, ...]


def slices(
    shape: Sequence[int], device: torch.device, block_rows: int = 1
) -> Iterator[tuple[Index, Index]]:
    """Indices that cover `[..., N, K]` in whole blocks of rows, each with that of its scales."""
    *leading, n, k = shape
    most = CPU_ELEMENTS if device.type == "cpu" else GPU_ELEMENTS
    if 0 in leading or n == 0:
        return
    if leading and n * k <= most:
        step = most // max(n * k, 1)
        for outer in itertools.product(*map(range, leading[:-1])):
            for first in range(0, leading[-1], step):
                matrices: Index = (*outer, slice(first, first + step))
                yield matrices, matrices
        return
    step = max(most // max(block_rows * k, 1), 1)
    for matrix in itertools.product(*map(range, leading)):
        for block in range(0, blocks(n, block_rows), step):
            rows: Index = (*matrix, slice(block * block_rows, (block + step) * block_rows))
            scales: Index = (*matrix, slice(block, block + step))
            yield rows, scales
