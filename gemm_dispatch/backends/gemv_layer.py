"""A decode step on the `gemv` kernels, named `direct_<first GEMM>+<second GEMM>`.

`split4` has four warps share K. A `_late` first GEMM lets the second start only at its last step,
so that the second's first loads fill the gap between them.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from gemm_dispatch.backends import cost, direct_layer, layer
from gemm_dispatch.backends.base import LayerKernel
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.gemv_model import COLS, strip_of
from gemm_dispatch.backends.layer_steps import native_choices
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import VECTOR_BYTES, Problem

FIRSTS = {
    f"split{ways}{'_late' * is_late}": (ways, is_late)
    for is_late in (True, False)
    for ways in (2, 4, 8, 16)
}
SECONDS = {f"split{ways}": ways for ways in (1, 2, 3, 4, 8, 16)}

_MOST_WARPS, _SECOND_COLS = 16, 8
_GAP_US, _LATE_PAYS_FROM_US = 1.0, 60.0


def candidates(problem: LayerProblem, every_pair: bool) -> dict[str, float]:
    if not _can_fuse(problem):
        return {}
    # Each pair streams its own weights, like a batch of one-row GEMMs.
    first, second = (
        replace(gemm, groups=problem.rows, rows=1, counts=None)
        for gemm in layer.layer_gemms(problem)
    )
    ups = {name: _first_us(first, *variant) for name, variant in FIRSTS.items()}
    downs = {name: _second_us(problem, second, ways) for name, ways in SECONDS.items()}
    return {
        f"{direct_layer.PREFIX}{up}+{down}": cost.LAUNCH_US + up_us + down_us
        for up, up_us in layer.to_pair(ups, every_pair)
        for down, down_us in layer.to_pair(downs, every_pair)
    }


def prepare(problem: LayerProblem, candidate: str) -> LayerKernel:
    up, down = candidate.removeprefix(direct_layer.PREFIX).split("+")
    first, second = direct_layer.native_shapes(problem)
    activation = getattr(kernels().Activation, problem.activation.name)
    choices = native_choices(problem)
    with torch.cuda.device(problem.device.handle):
        up_plan = kernels().plan_gemv_pairs(first, activation, choices, *FIRSTS[up])
        down_plan = kernels().plan_gemv_weighted_sum(second, choices, SECONDS[down])
    return direct_layer.chained(problem, up_plan, down_plan)


def _can_fuse(problem: LayerProblem) -> bool:
    """What the composed layer's GEMMs do not already require."""
    return (
        direct_layer.suits(problem)
        and problem.x.layout == "row"
        and problem.x.alignment == VECTOR_BYTES
        and all(
            # A strip can quantise its own block of a row, but an int8 scale spans the whole row.
            weights.layout == "row" and weights.format != "int8"
            for weights in (problem.w13, problem.w2)
        )
    )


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
