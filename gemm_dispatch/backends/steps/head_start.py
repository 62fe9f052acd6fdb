"""How much of `w13` a layer's sort has L2 fetch, as `csrc/moe/head_start.cuh` explains."""

from __future__ import annotations

from typing import NamedTuple

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import VECTOR_BYTES

PIECE_BYTES = 8192
"""`HeadStart::kPieceBytes`."""

# Measured on an H100. More pieces, or fewer blocks to ask for them, hold the sort up.
_BLOCKS, _MOST_BLOCK_PIECES = 32, 27
_SURE_ROWS = 2
"""With so many for each expert, most are chosen."""
_FIRST_SHARE = 8
"""The first GEMM reaches one in so many experts before L2 drops their pieces."""


class HeadStart(NamedTuple):
    expert_stride: int = 0
    expert_pieces: int = 0
    first_experts: int = 0
    blocks: int = 0
    block_pieces: int = 0


def head_start(problem: LayerProblem) -> HeadStart:
    w13, experts = problem.w13, problem.experts
    if not _gains(problem):
        return HeadStart()
    itemsize = 1 if w13.format else problem.dtype.itemsize
    # Up to the start of the last line, since a padded one may end with the allocation.
    is_transposed = w13.layout == "col"
    span = (problem.hidden - 1) * w13.col if is_transposed else (problem.projected - 1) * w13.row
    pieces = min(span * itemsize // PIECE_BYTES, 2**31 - 1)
    is_sure = problem.own_share * problem.rows >= _SURE_ROWS * experts
    first_experts = max(experts // _FIRST_SHARE, 1) if is_sure else 0
    wanted = pieces * (first_experts or min(problem.rows, experts))
    if not (block_pieces := min(wanted // _BLOCKS, _MOST_BLOCK_PIECES)):
        return HeadStart()
    return HeadStart(w13.group * itemsize, pieces, first_experts, _BLOCKS, block_pieces)


def _gains(problem: LayerProblem) -> bool:
    """Packed weights' short tiles fit two to a multiprocessor. With these blocks in the way they
    pair up while others stand empty, which costs up to a third more."""
    w13 = problem.w13
    is_packed = w13.format is not None and FORMATS[w13.format].is_packed
    is_measured = problem.device.capability == (9, 0)
    return is_measured and problem.multiplies and w13.alignment == VECTOR_BYTES and not is_packed
