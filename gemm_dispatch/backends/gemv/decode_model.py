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


class _Pace(NamedTuple):
    """What a step of a warp costs, in µs."""

    first_latency: float
    """The longer where a block must first find its row's scale."""
    second_latency: float
    issue: float
    """Of its multiprocessor's time."""
    slowdown: float
    """Against the best streaming."""


_PACES = {
    None: _Pace(0.79, 0.40, 0.014, 1.04),
    "bf12": _Pace(1.73, 1.42, 0.017, 1.05),
    "fp8_block": _Pace(1.58, 0.40, 0.017, 1.16),
    "fp8": _Pace(1.62, 1.14, 0.021, 1.20),
    "int4": _Pace(1.48, 1.58, 0.028, 1.12),
    "int4_zp": _Pace(1.53, 1.60, 0.030, 1.08),
    "mxfp4": _Pace(1.30, 1.53, 0.030, 1.12),
    "nvfp4": _Pace(1.48, 1.40, 0.038, 1.02),
    "int4_fp8": _Pace(2.82, 1.41, 0.027, 1.02),
    "mxfp4_fp8": _Pace(2.61, 1.31, 0.032, 1.02),
}

LAUNCHES_US = 3.74
_MOST_WARPS, _SECOND_COLS = 16, 8
_US_PER_WARP, _ROUND_US = 0.065, 0.856
_FIRST_SETUP, _SECOND_SETUP = 3.33, 4.03
"""A warp's instructions beside its steps, in steps."""
_GAP_US, _LATE_PAYS_FROM_US = 0.7, 60.0
_FOUND_IN_L2 = 0.251
"""Of the weights that a second token reads again."""
_FEW_WARPS = 1.15
"""Over a multiprocessor's warps, how much slower memory is for the few loads in flight."""

_ONCE_START_US, _ONCE_STRIP_US, _ONCE_SLOWDOWN = 2.38, 0.054, 1.02
_ONCE_ISSUE, _PER_ROW, _SMALL_GROUPS = 2.4, 0.251, 1.18
"""How much longer its steps take; and more for each further row, and for `int4`'s small groups."""


def first_us(gemm: Problem, k_split: int, is_late: bool) -> float:
    steps, blocks = _steps(gemm), gemm.rows * math.ceil(gemm.n / COLS)
    latency_us = _US_PER_WARP * k_split + _pace(gemm).first_latency * math.ceil(steps / k_split)
    us = _blocks_us(gemm, blocks, k_split, latency_us, steps + k_split * _FIRST_SETUP)
    return us + (0 if is_late == (us > _LATE_PAYS_FROM_US) else _GAP_US)


def second_us(gemm: Problem, top_k: int, k_split: int) -> float:
    steps, strips = _steps(gemm), math.ceil(top_k / 2)
    rounds = math.ceil(strips / (_MOST_WARPS // k_split))
    blocks = gemm.rows // top_k * gemm.n // _SECOND_COLS
    warps = math.ceil(strips / rounds) * k_split
    round_us = _ROUND_US + _pace(gemm).second_latency * math.ceil(steps / k_split)
    issued = strips * (steps + k_split * _SECOND_SETUP)
    return _blocks_us(gemm, blocks, warps, rounds * round_us, issued)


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


def _blocks_us(gemm: Problem, blocks: int, warps: int, latency_us: float, issued: float) -> float:
    """For `blocks` that each issue as much as so many steps."""
    pace, multiprocessors = _pace(gemm), gemm.device.multiprocessors
    each_us = cost.memory_us(one_row_each(gemm))
    memory_us = pace.slowdown * (each_us + _FOUND_IN_L2 * (cost.weights_us(gemm) - each_us))
    issue_us = math.ceil(blocks / multiprocessors) * issued * pace.issue
    resident = strip_of(gemm).resident_warps // warps
    waves = blocks / (resident * multiprocessors)
    memory_us *= 1 + _FEW_WARPS / (min(waves, 1) * resident * warps)
    busy_us = cost.overlapped(memory_us, issue_us)
    return cost.waves_us(one_row_each(gemm), waves, latency_us, busy_us)


def _once_us(gemm: Problem, strips: float) -> float:
    """For the strips of the busiest block."""
    assert gemm.w.quantization
    steps = _MOST_WARPS * math.ceil(strips * _steps(gemm) / _MOST_WARPS)
    rows = max(cost.grouped_rows(gemm) / cost.active_groups(gemm), 1)
    step_us = _pace(gemm).issue * _ONCE_ISSUE * (1 + _PER_ROW * (rows - 1))
    if gemm.w.format in ("int4", "int4_zp") and 0 < gemm.w.quantization.group_size < 128:
        step_us *= _SMALL_GROUPS
    busy_us = steps * step_us + strips * _ONCE_STRIP_US
    return _ONCE_START_US + cost.overlapped(busy_us, _ONCE_SLOWDOWN * cost.weights_us(gemm))
