"""A decode step on the `gemv` kernels, named `direct_<first GEMM>+<second GEMM>`.

`split4` has four warps share K. A `_late` first GEMM lets the second start only at its last step,
so that the second's first loads fill the gap between them. Those read an expert for each token that
chose it, and `once` for them all.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import BF12, FP8, NIBBLES, NIBBLES_FP8, PLAIN
from gemm_dispatch.backends.gemv import once
from gemm_dispatch.backends.gemv.gemm import Gemv
from gemm_dispatch.backends.gemv.model import COLS, strip_of
from gemm_dispatch.backends.layer.chunks import layer_gemms
from gemm_dispatch.backends.layer.direct import DirectFamily, one_row_each
from gemm_dispatch.backends.layer.paired import Estimates
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.limits import needs_layout
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import Problem

FIRSTS = {
    f"split{ways}{'_late' * is_late}": (ways, is_late)
    for is_late in (True, False)
    for ways in (2, 4, 8, 12, 16)
}
SECONDS = {f"split{ways}": ways for ways in (1, 2, 3, 4, 8, 16)}

_MOST_WARPS, _SECOND_COLS = 16, 8
_GAP_US, _LATE_PAYS_FROM_US = 1.0, 60.0


class Direct(DirectFamily):
    weight_formats = tuple(weights for weights, _ in (PLAIN, BF12, *FP8, *NIBBLES, *NIBBLES_FP8))

    def __init__(self, gemm: Gemv) -> None:
        super().__init__(gemm, [*FIRSTS, once.NAME], [*SECONDS, once.NAME])

    def limits(self, problem: LayerProblem) -> list[str]:
        return (
            super().limits(problem)
            + needs_layout("w13", problem.w13)
            + needs_layout("w2", problem.w2)
        )

    def halves(self, problem: LayerProblem) -> tuple[Collection[str], Collection[str]]:
        first, second = map(once.takes, layer_gemms(problem))
        return self.firsts if first else FIRSTS, self.seconds if second else SECONDS

    def halves_us(self, problem: LayerProblem) -> tuple[Estimates, Estimates, float]:
        up, down = layer_gemms(problem)
        first, second = one_row_each(up), one_row_each(down)
        firsts = {name: _first_us(first, *variant) for name, variant in FIRSTS.items()}
        seconds = {name: _second_us(problem, second, ways) for name, ways in SECONDS.items()}
        if once.takes(up):
            firsts[once.NAME] = once.first_us(up)
        if once.takes(down):
            seconds[once.NAME] = once.second_us(down)
        return firsts, seconds, cost.LAUNCH_US

    def plan_first(self, shape: Any, activation: Any, choices: Any, name: str) -> Any:
        if name == once.NAME:
            return kernels().plan_gemv_visits(shape, activation, choices)
        return kernels().plan_gemv_pairs(shape, activation, choices, *FIRSTS[name])

    def plan_second(self, shape: Any, choices: Any, name: str) -> Any:
        if name == once.NAME:
            return kernels().plan_gemv_visited_sum(shape, choices)
        return kernels().plan_gemv_weighted_sum(shape, choices, SECONDS[name])


def _first_us(gemm: Problem, k_split: int, is_late: bool) -> float:
    blocks = gemm.groups * math.ceil(gemm.n / COLS)
    block_us = strip_of(gemm).tile_us(gemm.k, k_split)
    streaming_us = _streaming_us(gemm, blocks, k_split, block_us)
    return streaming_us + (0 if is_late == (streaming_us > _LATE_PAYS_FROM_US) else _GAP_US)


def _second_us(problem: LayerProblem, gemm: Problem, k_split: int) -> float:
    strips = math.ceil(problem.top_k / 2)
    rounds = math.ceil(strips / (_MOST_WARPS // k_split))
    blocks = problem.tokens * gemm.n // _SECOND_COLS
    block_us = rounds * strip_of(gemm).tile_us(gemm.k, k_split)
    return _streaming_us(gemm, blocks, math.ceil(strips / rounds) * k_split, block_us)


def _streaming_us(gemm: Problem, blocks: int, warps: int, block_us: float) -> float:
    """The time for `blocks` that need `block_us` each when memory keeps up with them."""
    strip = strip_of(gemm)
    waves = blocks / (strip.resident_warps // warps * gemm.device.multiprocessors)
    return cost.waves_us(gemm, waves, block_us, cost.memory_us(gemm) * strip.slowdown)
