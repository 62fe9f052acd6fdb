"""The `gemv` kernels' variants, and estimates of their times."""

from __future__ import annotations

import math
from typing import NamedTuple

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import BF12, FP8, PLAIN, FormatPair
from gemm_dispatch.problem import Problem

ROWS, COLS = 8, 16
"""Of the narrowest tile."""

_WARPS = 8

# Fitted to an H100, and the 4-bit strips' steps and the cost of x to an H200.
_TILE_US = 1.2
_X_COST = 0.5
"""Of a byte of x, which each strip reads from the caches, against a byte of weights."""


class Strip(NamedTuple):
    """One warp's share of a tile, as `csrc/gemv` has it for one format or layout."""

    depth: int
    resident_warps: int
    step_us: float
    slowdown: float
    """Against the best streaming: short runs of addresses cost memory more, as does widening."""
    cols: int = COLS

    def tile_us(self, k: int, k_split: int) -> float:
        return _TILE_US + self.step_us * math.ceil(k / (self.depth * k_split))


K_SPLITS = {f"split{ways}": ways for ways in (1, 2, 4, 8)}

ROW_MAJOR: dict[FormatPair, Strip] = {
    PLAIN: Strip(128, 24, 0.8, 1.04),
    BF12: Strip(128, 23, 0.8, 1.25),
    ("int4", None): Strip(256, 20, 1.25, 1.2),
    ("mxfp4", None): Strip(256, 20, 1.35, 1.3),
    ("int4_zp", None): Strip(256, 20, 1.3, 1.25),
    ("nvfp4", None): Strip(256, 20, 1.4, 1.35),
    ("int4_fp8", "fp8"): Strip(256, 20, 1.5, 1.35),
    ("mxfp4_fp8", "fp8"): Strip(256, 20, 1.55, 1.45),
    **dict.fromkeys(FP8, Strip(128, 32, 0.5, 1.06)),
    ("int8", "int8"): Strip(256, 24, 0.8, 1.04),
}
_COLUMN_MAJOR = Strip(64, 16, 0.8, 1.25, cols=64)


def strip_of(problem: Problem) -> Strip:
    if problem.w.layout == "col":
        return _COLUMN_MAJOR
    return ROW_MAJOR[problem.w.format, problem.x.format]


def estimate_us(problem: Problem, k_split: int) -> float:
    strip = strip_of(problem)
    row_tiles = cost.row_tiles(problem, ROWS)
    tiles = row_tiles * max(math.ceil(problem.n * k_split / (strip.cols * _WARPS)), 1)
    waves = tiles / (strip.resident_warps // _WARPS * problem.device.multiprocessors)
    # Every tile of a group reads all its weights; L2 saves half of that.
    rereads = max(row_tiles / cost.active_groups(problem) - 1, 0)
    x_bytes, w_bytes = (cost.bytes_per_value(problem, array) for array in (problem.x, problem.w))
    more_x = max(cost.grouped_rows(problem) / row_tiles - 1, 0) * x_bytes / (strip.cols * w_bytes)
    memory_us = cost.memory_us(problem) * (strip.slowdown + rereads / 2 + _X_COST * more_x)
    tile_us = strip.tile_us(problem.k, k_split)
    return cost.start_us(problem) + cost.waves_us(problem, waves, tile_us, memory_us)
