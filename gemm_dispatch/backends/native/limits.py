"""Reasons for refusing a problem that several families share."""

from __future__ import annotations

import torch

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Operand, Problem, dtype_name


def needs_dtype(problem: Problem, dtypes: tuple[torch.dtype, ...]) -> list[str]:
    if problem.dtype in dtypes:
        return []
    return [f"takes {' or '.join(map(dtype_name, dtypes))}, not {dtype_name(problem.dtype)}"]


def half_dtypes(problem: Problem) -> tuple[torch.dtype, ...]:
    return FORMATS[problem.w.format].half_dtypes if problem.w.format else HALF_DTYPES


def needs_layout(name: str, operand: Operand, *, transposable: bool = False) -> list[str]:
    if operand.layout == "row" or (transposable and operand.layout == "col"):
        return []
    where = "one of its last two dimensions" if transposable else "its last dimension"
    return [f"{name} needs a unit stride in {where}"]


def needs_alignment(name: str, operand: Operand, least: int = VECTOR_BYTES) -> list[str]:
    if operand.alignment >= least:
        return []
    return [
        f"{name} needs an address and strides that are multiples of {least} bytes, "
        f"not {operand.alignment}"
    ]


def needs_whole_vectors(name: str, size: int) -> list[str]:
    """For a dimension of 16-bit elements that a kernel moves 16 bytes at a time."""
    return [] if size % 8 == 0 else [f"{name} needs to be a multiple of 8, not {size}"]


def needs_roundable_sizes(*sizes: int) -> list[str]:
    """For a kernel that rounds them up to whole tiles in 32 bits."""
    return [] if max(sizes) <= 2**30 else [f"takes sizes up to 2^30, not {max(sizes)}"]


def needs_countable_tiles(problem: Problem, tile_rows: int, tile_cols: int) -> list[str]:
    """Kernels number their tiles in 32 bits, with headroom for stepping past the last."""
    rows = problem.groups * problem.stored_rows if problem.is_masked else problem.total_rows
    row_tiles = problem.groups + 1 + rows // tile_rows
    tiles = row_tiles * -(-problem.n // tile_cols)
    return [] if tiles < 2**30 else [f"the output could have {tiles} tiles, and the limit is 2^30"]


def is_in_whole_vectors(problem: Problem) -> bool:
    vector = VECTOR_BYTES // problem.dtype.itemsize
    return problem.alignment == VECTOR_BYTES and problem.n % vector == problem.k % vector == 0
