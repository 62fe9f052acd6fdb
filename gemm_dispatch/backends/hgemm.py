"""The `hgemm` backend: the portable kernel that takes every shape, stride and alignment."""

from __future__ import annotations

from typing import Any

import torch

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import BF12, FP8, NIBBLES, NIBBLES_FP8, PLAIN, Backend
from gemm_dispatch.backends.layer.composed import Composed
from gemm_dispatch.backends.native.extension import kernels, why_no_kernels
from gemm_dispatch.backends.native.gemm import NativeGemm
from gemm_dispatch.backends.native.limits import needs_countable_tiles, needs_dtype
from gemm_dispatch.problem import HALF_DTYPES, Problem

_Tile = tuple[int, int, float]
# Rows, columns, and the FLOPs per µs that a multiprocessor reaches without tensor cores.
_TILES = {"16x64": (16, 64, 1.0e5), "128x128": (128, 128, 2.4e5)}
_US_PER_K = 0.02  # a block waits for each slice of K in turn
_INT8_SPEEDUP = 2  # four products to an instruction, which issues at half the rate


class Hgemm(NativeGemm[_Tile]):
    formats = PLAIN, BF12, *FP8, ("int8", "int8"), *NIBBLES, *NIBBLES_FP8
    names = _TILES

    def limits(self, problem: Problem) -> list[str]:
        exact = (torch.int32,) if problem.w.format == "int8" else ()
        reasons = needs_dtype(problem, (*HALF_DTYPES, torch.float32, *exact))
        return reasons + needs_countable_tiles(problem, 16, 64)

    def variants(self, problem: Problem) -> dict[str, _Tile]:
        return _TILES

    def estimate_us(self, problem: Problem, variant: _Tile) -> float:
        return _estimate_us(problem, *variant)

    def plan(self, problem: Problem, shape: Any, name: str) -> Any:
        return kernels().plan_hgemm(shape, name)


def _estimate_us(problem: Problem, rows: int, cols: int, flops_per_us: float) -> float:
    tiles = cost.row_tiles(problem, rows) * -(-problem.n // cols)
    waves = max(tiles / problem.device.multiprocessors, 1)
    arithmetic_us = waves * 2 * rows * cols * problem.k / flops_per_us
    if problem.w.format == "int8":
        arithmetic_us /= _INT8_SPEEDUP
    busy_us = max(arithmetic_us, 2 * cost.memory_us(problem))
    return 2 * cost.LAUNCH_US + busy_us + _US_PER_K * problem.k


_GEMM = Hgemm()
BACKEND = Backend("hgemm", why_no_kernels, (_GEMM, Composed(_GEMM)))
