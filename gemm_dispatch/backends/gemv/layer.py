"""A decode step on the `gemv` kernels, named `direct_<first GEMM>+<second GEMM>`.

`split4` has four warps share K. A `_late` first GEMM lets the second start only at its last step,
so that the second's first loads fill the gap between them. Those read an expert for each token that
chose it, and `once` for them all.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from gemm_dispatch.backends.contract import BF12, FP8, NIBBLES, NIBBLES_FP8, PLAIN
from gemm_dispatch.backends.gemv import decode_model
from gemm_dispatch.backends.gemv.gemm import Gemv
from gemm_dispatch.backends.gemv.model import COLS
from gemm_dispatch.backends.layer.chunks import layer_gemms
from gemm_dispatch.backends.layer.direct import DirectFamily
from gemm_dispatch.backends.layer.paired import Estimates
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.limits import needs_layout
from gemm_dispatch.formats.nibbles import PACK
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import Problem

FIRSTS = {
    f"split{ways}{'_late' * is_late}": (ways, is_late)
    for is_late in (True, False)
    for ways in (2, 4, 8, 12, 16)
}
SECONDS = {f"split{ways}": ways for ways in (1, 2, 3, 4, 8, 16)}
ONCE = "once"

_LEAST_K, _MOST_EXPERTS = 128, 2**25 - 1


class Direct(DirectFamily):
    weight_formats = tuple(weights for weights, _ in (PLAIN, BF12, *FP8, *NIBBLES, *NIBBLES_FP8))

    def __init__(self, gemm: Gemv) -> None:
        super().__init__(gemm, [*FIRSTS, ONCE], [*SECONDS, ONCE])

    def limits(self, problem: LayerProblem) -> list[str]:
        return (
            super().limits(problem)
            + needs_layout("w13", problem.w13)
            + needs_layout("w2", problem.w2)
        )

    def halves(self, problem: LayerProblem) -> tuple[Collection[str], Collection[str]]:
        first, second = map(_reads_once, layer_gemms(problem))
        return self.firsts if first else FIRSTS, self.seconds if second else SECONDS

    def halves_us(self, problem: LayerProblem) -> tuple[Estimates, Estimates, float]:
        up, down = layer_gemms(problem)
        firsts = {name: decode_model.first_us(up, *variant) for name, variant in FIRSTS.items()}
        seconds = {
            name: decode_model.second_us(down, problem.top_k, ways)
            for name, ways in SECONDS.items()
        }
        if _reads_once(up):
            firsts[ONCE] = decode_model.first_once_us(up)
        if _reads_once(down):
            seconds[ONCE] = decode_model.second_once_us(down)
        return firsts, seconds, decode_model.LAUNCHES_US

    def plan_first(self, shape: Any, activation: Any, choices: Any, name: str) -> Any:
        if name == ONCE:
            return kernels().plan_gemv_visits(shape, activation, choices)
        return kernels().plan_gemv_pairs(shape, activation, choices, *FIRSTS[name])

    def plan_second(self, shape: Any, choices: Any, name: str) -> Any:
        if name == ONCE:
            return kernels().plan_gemv_visited_sum(shape, choices)
        return kernels().plan_gemv_weighted_sum(shape, choices, SECONDS[name])


def _reads_once(gemm: Problem) -> bool:
    """Whether the `once` kernels take it. Their loads are unguarded, and convert no scale."""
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
