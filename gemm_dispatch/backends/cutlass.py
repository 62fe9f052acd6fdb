"""The `cutlass` backend: CUTLASS's Ampere grouped GEMM, for every card from sm_80 on."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.cards import multiprocessor_of
from gemm_dispatch.backends.contract import Backend
from gemm_dispatch.backends.layer.composed import Composed
from gemm_dispatch.backends.native.extension import kernels, needs_capability
from gemm_dispatch.backends.native.gemm import NativeGemm
from gemm_dispatch.backends.native.limits import (
    is_in_whole_vectors,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_roundable_sizes,
)
from gemm_dispatch.problem import HALF_DTYPES, Problem


class _Tile(NamedTuple):
    rows: int
    memory_share: float
    """The part of the card's bandwidth that it reaches."""
    tensor_share: float
    """The same of its rate on `mma.sync`."""


_COLS = 128
_ALIGNED = {"32x128": _Tile(32, 0.88, 0.31), "128x128": _Tile(128, 0.82, 0.62)}
_UNALIGNED = {"64x128_unaligned": _Tile(64, 0.4, 0.15)}


class Cutlass(NativeGemm[_Tile]):
    names = _ALIGNED | _UNALIGNED

    def limits(self, problem: Problem) -> list[str]:
        return [
            *needs_dtype(problem, HALF_DTYPES),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=True),
            *needs_layout("out", problem.out),
            *needs_countable_tiles(problem, _ALIGNED["32x128"].rows, _COLS),
            *needs_roundable_sizes(problem.stored_rows, problem.n, problem.k),
        ]

    def variants(self, problem: Problem) -> dict[str, _Tile]:
        return _ALIGNED if is_in_whole_vectors(problem) else _UNALIGNED

    def estimate_us(self, problem: Problem, variant: _Tile) -> float:
        each = multiprocessor_of(problem.device)
        flops_per_us = 2 * each.products_per_cycle * each.megahertz * variant.tensor_share
        busy_us = max(
            cost.memory_us(problem) / variant.memory_share,
            cost.tensor_us(problem, variant.rows, flops_per_us),
        )
        # K is never split, so few tiles leave multiprocessors idle.
        tiles = cost.row_tiles(problem, variant.rows) * max(-(-problem.n // _COLS), 1)
        crowding = max(problem.device.multiprocessors / tiles / 2, 1)
        return 3 * cost.LAUNCH_US + busy_us * crowding

    def plan(self, problem: Problem, shape: Any, name: str) -> Any:
        return kernels().plan_cutlass(shape, name)


_GEMM = Cutlass()
BACKEND = Backend("cutlass", partial(needs_capability, "cutlass", (8, 0)), (_GEMM, Composed(_GEMM)))
