"""The `gemv` backend: weight streaming for a few rows per group."""

from __future__ import annotations

from typing import Any

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.native import (
    NativeBackend,
    needs_alignment,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_whole_vectors,
)
from gemm_dispatch.problem import HALF_DTYPES, Problem

_TILE_ROWS, _WARPS = 8, 8
_STRIP_COLS = {"row": 16, "col": 64}
_K_SPLITS = {f"split{ways}": ways for ways in (1, 2, 4, 8)}


class GemvBackend(NativeBackend):
    name = "gemv"
    revision = 1
    min_capability = (8, 0)

    def refusals(self, problem: Problem) -> list[str]:
        return [
            *needs_dtype(problem, HALF_DTYPES),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=True),
            *needs_alignment("x", problem.x),
            *needs_alignment("weights", problem.w),
            *needs_whole_vectors("K", problem.k),
            *(needs_whole_vectors("N", problem.n) if problem.w.layout == "col" else []),
            *needs_countable_tiles(problem, _TILE_ROWS, _STRIP_COLS["row"]),
        ]

    def candidates(self, problem: Problem) -> dict[str, float]:
        return {name: _estimate_us(problem, ways) for name, ways in _K_SPLITS.items()}

    def plan(self, shape: Any, candidate: str) -> Any:
        return kernels().plan_gemv(shape, _K_SPLITS[candidate])


def _estimate_us(problem: Problem, k_split: int) -> float:
    passes = cost.row_tiles(problem, _TILE_ROWS) / cost.active_groups(problem)
    return cost.LAUNCH_US + cost.memory_us(problem) * passes + abs(k_split - 4) * 0.1
