"""Estimates of the halves of a decode step on `gemv`.

A half is held back by memory, by the latency of a warp's steps, or by a multiprocessor's
instructions. The constants are fitted to an H100 and an H200.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.gemv.model import COLS, strip_of
from gemm_dispatch.backends.layer.direct import one_row_each
from gemm_dispatch.formats import kernels_format
from gemm_dispatch.problem import Problem


class _Half(NamedTuple):
    resident_warps: int
    """As many as its registers allow on Hopper."""
    step_us: float
    """A warp's latency."""


class _Pace(NamedTuple):
    first: _Half
    second: _Half
    issue_us: float
    """A step's share of its multiprocessor."""
    slowdown: float
    """Against the best streaming."""
    row_scale_us: float = 0
    """For each of a warp's steps, while the first blocks read their row through for its scale."""


_PACES = {
    None: _Pace(_Half(24, 0.71), _Half(28, 0.44), 0.006, 1.02),
    "bf12": _Pace(_Half(24, 1.70), _Half(24, 1.36), 0.009, 1.03),
    "fp8_block": _Pace(_Half(32, 1.00), _Half(28, 1.04), 0.002, 1.16),
    "fp8": _Pace(_Half(32, 1.45), _Half(28, 1.12), 0.009, 1.17),
    "int4": _Pace(_Half(20, 1.55), _Half(20, 1.52), 0.016, 1.08),
    "int4_zp": _Pace(_Half(20, 1.59), _Half(20, 1.51), 0.017, 1.05),
    "mxfp4": _Pace(_Half(20, 1.24), _Half(20, 1.37), 0.016, 1.14),
    "nvfp4": _Pace(_Half(20, 1.55), _Half(20, 1.33), 0.023, 1.02),
    "int4_fp8": _Pace(_Half(24, 2.15), _Half(24, 1.96), 0.022, 1.02, 0.9),
    "mxfp4_fp8": _Pace(_Half(24, 2.00), _Half(24, 1.97), 0.022, 1.02, 0.9),
}

LAUNCHES_US = 4.21
_MOST_WARPS, _SECOND_COLS = 16, 8
_US_PER_WARP, _ROUND_US = 0.087, 1.14
_FIRST_SETUP, _SECOND_SETUP = 6.21, 6.77
"""A warp's instructions beside its steps, in steps."""
_GAP_US, _LATE_PAYS_FROM_US = 0.649, 60.0
_FOUND_IN_L2 = 0.372
"""Of the weights that a second token reads again."""
_FEW_WARPS = 1.45
"""Over a multiprocessor's warps, how much slower memory is for the few loads in flight."""

_ONCE_START_US, _ONCE_STRIP_US, _ONCE_SLOWDOWN = 2.31, 0.051, 1.05
_ONCE_ISSUE, _PER_ROW, _SMALL_GROUPS = 4.17, 0.116, 1.21
"""How much longer its steps take; and more for each further row, and for `int4`'s small groups."""


def first_us(gemm: Problem, k_split: int, is_late: bool) -> float:
    half, steps, blocks = _pace(gemm).first, _steps(gemm), gemm.rows * math.ceil(gemm.n / COLS)
    latency_us = _US_PER_WARP * k_split + half.step_us * math.ceil(steps / k_split)
    us = _blocks_us(gemm, half, blocks, k_split, latency_us, steps + k_split * _FIRST_SETUP)
    us += _pace(gemm).row_scale_us * steps / k_split
    return us + (0 if is_late == (us > _LATE_PAYS_FROM_US) else _GAP_US)


def second_us(gemm: Problem, top_k: int, k_split: int) -> float:
    half, steps, strips = _pace(gemm).second, _steps(gemm), math.ceil(top_k / 2)
    rounds = math.ceil(strips / (_MOST_WARPS // k_split))
    blocks = gemm.rows // top_k * gemm.n // _SECOND_COLS
    warps = math.ceil(strips / rounds) * k_split
    round_us = _ROUND_US + half.step_us * math.ceil(steps / k_split)
    issued = strips * (steps + k_split * _SECOND_SETUP)
    return _blocks_us(gemm, half, blocks, warps, rounds * round_us, issued)


def first_once_us(gemm: Problem) -> float:
    strips = cost.active_groups(gemm) * gemm.n / COLS
    return _once_us(gemm, math.ceil(strips / gemm.device.multiprocessors))


def second_once_us(gemm: Problem) -> float:
    """A block owns whole columns, so the shares are less even."""
    col_tiles = math.ceil(gemm.n / COLS / gemm.device.multiprocessors)
    return _once_us(gemm, cost.active_groups(gemm) * col_tiles)


def _pace(gemm: Problem) -> _Pace:
    return _PACES[kernels_format(gemm.w.format)]


def _steps(gemm: Problem) -> int:
    return math.ceil(gemm.k / strip_of(gemm).depth)


def _blocks_us(
    gemm: Problem, half: _Half, blocks: int, warps: int, latency_us: float, issued: float
) -> float:
    """For `blocks` that each issue as much as so many steps."""
    pace, multiprocessors = _pace(gemm), gemm.device.multiprocessors
    each_us = cost.memory_us(one_row_each(gemm))
    memory_us = pace.slowdown * (each_us + _FOUND_IN_L2 * (cost.weights_us(gemm) - each_us))
    issue_us = math.ceil(blocks / multiprocessors) * issued * pace.issue_us
    resident = half.resident_warps // warps
    waves = blocks / (resident * multiprocessors)
    memory_us *= 1 + _FEW_WARPS / (min(waves, 1) * resident * warps)
    busy_us = cost.overlapped(memory_us, issue_us)
    return cost.waves_us(one_row_each(gemm), waves, latency_us, busy_us)


def _once_us(gemm: Problem, strips: float) -> float:
    """For the strips of the busiest block."""
    assert gemm.w.quantization
    steps = _MOST_WARPS * math.ceil(strips * _steps(gemm) / _MOST_WARPS)
    rows = max(cost.grouped_rows(gemm) / cost.active_groups(gemm), 1)
    step_us = _pace(gemm).issue_us * _ONCE_ISSUE * (1 + _PER_ROW * (rows - 1))
    if gemm.w.format in ("int4", "int4_zp") and 0 < gemm.w.quantization.group_size < 128:
        step_us *= _SMALL_GROUPS
    busy_us = steps * step_us + strips * _ONCE_STRIP_US
    return _ONCE_START_US + cost.overlapped(busy_us, _ONCE_SLOWDOWN * cost.weights_us(gemm))
