"""The `gemv` backend: weight streaming for a few rows per group."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.native import (
    NativeBackend,
    needs_alignment,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_plain_weights,
    needs_whole_vectors,
)
from gemm_dispatch.problem import HALF_DTYPES, Problem


class _Strip(NamedTuple):
    """One warp's share of a tile, for one layout of the weights."""

    cols: int
    depth: int
    resident_blocks: int
    slowdown: float
    """Against the best streaming: short runs of addresses cost memory more."""


_TILE_ROWS, _WARPS = 8, 8
_STRIPS = {"row": _Strip(16, 128, 3, 1.04), "col": _Strip(64, 64, 2, 1.25)}
_K_SPLITS = {f"split{ways}": ways for ways in (1, 2, 4, 8)}

# Fitted to an H100.
_SCAN_US, _TILE_US, _STEP_US = 1.2, 1.2, 0.8


class GemvBackend(NativeBackend):
    name = "gemv"
    revision = 1
    min_capability = (8, 0)

    def refusals(self, problem: Problem) -> list[str]:
        if reasons := needs_plain_weights(problem):
            return reasons
        return [
            *needs_dtype(problem, HALF_DTYPES),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=True),
            *needs_alignment("x", problem.x),
            *needs_alignment("weights", problem.w),
            *needs_whole_vectors("K", problem.k),
            *(needs_whole_vectors("N", problem.n) if problem.w.layout == "col" else []),
            *needs_countable_tiles(problem, _TILE_ROWS, _STRIPS["row"].cols),
        ]

    def candidates(self, problem: Problem) -> dict[str, float]:
        return {name: _estimate_us(problem, ways) for name, ways in _K_SPLITS.items()}

    def plan(self, shape: Any, candidate: str) -> Any:
        return kernels().plan_gemv(shape, _K_SPLITS[candidate])


def _estimate_us(problem: Problem, k_split: int) -> float:
    strip = _STRIPS[problem.w.layout]
    row_tiles = cost.row_tiles(problem, _TILE_ROWS)
    tiles = row_tiles * max(math.ceil(problem.n * k_split / (strip.cols * _WARPS)), 1)
    waves = tiles / (strip.resident_blocks * problem.device.multiprocessors)
    tile_us = _TILE_US + _STEP_US * math.ceil(problem.k / (strip.depth * k_split))
    # Every tile of a group reads all its weights; L2 saves half of that.
    rereads = max(row_tiles / cost.active_groups(problem) - 1, 0)
    memory_us = cost.memory_us(problem) * (strip.slowdown + rereads / 2)
    start_us = cost.LAUNCH_US + (_SCAN_US if problem.counts else 0)
    return start_us + cost.waves_us(problem, waves, tile_us, memory_us)
