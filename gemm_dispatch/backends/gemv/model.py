"""The `gemv` kernels' variants, and estimates of their times."""

from __future__ import annotations

import math
from typing import NamedTuple

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import FP8, PLAIN, FormatPair
from gemm_dispatch.problem import Problem

ROWS, COLS = 8, 16
"""Of the smallest tile."""

_WARPS = 8

# Fitted to an H100, and the 4-bit strips' steps to an H200.
_SCAN_US, _TILE_US = 1.2, 1.2


class Variant(NamedTuple):
    k_split: int
    rows: int = ROWS

    @property
    def name(self) -> str:
        return f"split{self.k_split}" + ("" if self.rows == ROWS else f"_rows{self.rows}")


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


VARIANTS = {
    variant.name: variant
    for variant in (Variant(ways, rows) for rows in (ROWS, 32) for ways in (1, 2, 4, 8))
}

ROW_MAJOR: dict[FormatPair, Strip] = {
    PLAIN: Strip(128, 24, 0.8, 1.04),
    ("int4", None): Strip(256, 20, 1.0, 1.2),
    ("mxfp4", None): Strip(256, 20, 1.1, 1.3),
    ("int4_zp", None): Strip(256, 20, 1.05, 1.25),
    ("nvfp4", None): Strip(256, 20, 1.15, 1.35),
    ("int4_fp8", "fp8"): Strip(256, 20, 1.5, 1.35),
    ("mxfp4_fp8", "fp8"): Strip(256, 20, 1.55, 1.45),
    **dict.fromkeys(FP8, Strip(128, 32, 0.5, 1.06)),
    ("int8", "int8"): Strip(256, 24, 0.8, 1.04),
}
TALL: dict[FormatPair, Strip] = {("int8", "int8"): Strip(128, 16, 0.6, 1.15)}
_COLUMN_MAJOR = Strip(64, 16, 0.8, 1.25, cols=64)


def strip_of(problem: Problem, rows: int = ROWS) -> Strip:
    if problem.w.layout == "col":
        return _COLUMN_MAJOR
    return (ROW_MAJOR if rows == ROWS else TALL)[problem.w.format, problem.x.format]


def estimate_us(problem: Problem, variant: Variant) -> float:
    strip = strip_of(problem, variant.rows)
    row_tiles = cost.row_tiles(problem, variant.rows)
    tiles = row_tiles * max(math.ceil(problem.n * variant.k_split / (strip.cols * _WARPS)), 1)
    waves = tiles / (strip.resident_warps // _WARPS * problem.device.multiprocessors)
    # Every tile of a group reads all its weights; L2 saves half of that.
    rereads = max(row_tiles / cost.active_groups(problem) - 1, 0)
    memory_us = cost.memory_us(problem) * (strip.slowdown + rereads / 2)
    start_us = cost.LAUNCH_US + (_SCAN_US if problem.counts else 0)
    tile_us = strip.tile_us(problem.k, variant.k_split)
    return start_us + cost.waves_us(problem, waves, tile_us, memory_us)
