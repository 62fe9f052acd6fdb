"""Cuts large weights into slices, so that converting them needs little memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

SLICE_ELEMENTS = 2**25

Index = tuple[int | slice, ...]


def slices(shape: Sequence[int], block_rows: int = 1) -> Iterator[tuple[Index, Index]]:
    """Indices that cover `[..., N, K]` in whole blocks of rows, each with that of its scales."""
    *leading, n, k = shape
    if 0 in leading or n == 0:
        return
    if leading and n * k <= SLICE_ELEMENTS:
        step = SLICE_ELEMENTS // max(n * k, 1)
        matrices = [slice(first, first + step) for first in range(0, leading[-1], step)]
        for index in itertools.product(*map(range, leading[:-1]), matrices):
            yield index, index
        return
    step = max(SLICE_ELEMENTS // max(block_rows * k, 1), 1)
    for *matrix, row in itertools.product(*map(range, leading), range(0, n, step * block_rows)):
        block = row // block_rows
        yield (*matrix, slice(row, row + step * block_rows)), (*matrix, slice(block, block + step))
