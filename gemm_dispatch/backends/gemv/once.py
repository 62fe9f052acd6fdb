"""The decode kernels that read each expert once: what they take, and how long."""

from __future__ import annotations

import math

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import NIBBLES
from gemm_dispatch.backends.gemv.model import COLS, strip_of
from gemm_dispatch.formats.nibbles import PACK
from gemm_dispatch.problem import Problem

NAME = "once"

_LEAST_K, _MOST_EXPERTS = 128, 2**25 - 1
_WARPS = 16
# For one multiprocessor. Fitted to an H100.
_START_US, _STEP_US, _STRIP_US = 2.0, 0.092, 0.02
_PER_ROW = 0.06
"""How much longer a step takes for each row after an expert's first."""


def takes(gemm: Problem) -> bool:
    """Their loads are unguarded, and convert no scale."""
    if (gemm.w.format, gemm.x.format) not in NIBBLES:
        return False
    assert gemm.w.quantization
    scales_dtype = gemm.w.quantization.scales_dtype
    return (
        (scales_dtype == gemm.dtype or not scales_dtype.is_floating_point)
        and gemm.n % COLS == 0
        and gemm.k % PACK == 0
        and gemm.k >= _LEAST_K
        and gemm.groups <= _MOST_EXPERTS
    )


def first_us(gemm: Problem) -> float:
    strips = cost.active_groups(gemm) * gemm.n / COLS
    return _us(gemm, math.ceil(strips / gemm.device.multiprocessors))


def second_us(gemm: Problem) -> float:
    """A block owns whole columns, so the shares are less even."""
    col_tiles = math.ceil(gemm.n / COLS / gemm.device.multiprocessors)
    return _us(gemm, cost.active_groups(gemm) * col_tiles)


def _us(gemm: Problem, strips: float) -> float:
    """For the strips of the busiest block."""
    strip = strip_of(gemm)
    steps = _WARPS * math.ceil(strips * math.ceil(gemm.k / strip.depth) / _WARPS)
    rows = max(cost.grouped_rows(gemm) / cost.active_groups(gemm), 1)
    busy_us = steps * strip.step_us * _STEP_US * (1 + _PER_ROW * (rows - 1)) + strips * _STRIP_US
    return _START_US + max(busy_us, cost.weights_us(gemm))
