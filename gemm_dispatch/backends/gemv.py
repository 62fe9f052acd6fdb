"""The `gemv` backend: weight streaming for a few rows per group."""

from __future__ import annotations

from typing import Any

from gemm_dispatch.backends import direct_layer, gemv_layer, gemv_model
from gemm_dispatch.backends.base import LayerKernel, PrenormKernel
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.native import (
    NativeBackend,
    needs_alignment,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_whole_vectors,
)
from gemm_dispatch.backends.prenorm import Prenorm
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.prenorm_problem import PrenormProblem
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Problem

_PRENORM = Prenorm("gemv", most_rows=128, slowdown=1.4)


class GemvBackend(NativeBackend):
    name = "gemv"
    revision = 1
    min_capability = (8, 0)

    def refusals(self, problem: Problem) -> list[str]:
        return [
            *([] if problem.x.format else needs_dtype(problem, HALF_DTYPES)),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=not problem.w.format),
            *needs_alignment("x", problem.x),
            *needs_alignment("weights", problem.w),
            *_needs_whole_loads(problem),
            *(needs_whole_vectors("N", problem.n) if problem.w.layout == "col" else []),
            *needs_countable_tiles(problem, gemv_model.ROWS, gemv_model.COLS),
        ]

    def candidates(self, problem: Problem) -> dict[str, float]:
        return gemv_model.estimates(problem)

    def plan(self, shape: Any, candidate: str) -> Any:
        return kernels().plan_gemv(shape, *gemv_model.VARIANTS[candidate])

    def layer_candidates(self, problem: LayerProblem, every_pair: bool) -> dict[str, float]:
        fused = gemv_layer.candidates(problem, every_pair)
        return fused | super().layer_candidates(problem, every_pair)

    def prepare_layer(self, problem: LayerProblem, candidate: str) -> LayerKernel:
        if candidate.startswith(direct_layer.PREFIX):
            return gemv_layer.prepare(problem, candidate)
        return super().prepare_layer(problem, candidate)

    def prenorm_refusals(self, problem: PrenormProblem) -> list[str]:
        return needs_countable_tiles(problem, 16, 24)

    def prenorm_candidates(self, problem: PrenormProblem) -> dict[str, float]:
        return _PRENORM.candidates(problem)

    def prepare_prenorm(self, problem: PrenormProblem, candidate: str) -> PrenormKernel:
        return _PRENORM.prepare(problem)


def _needs_whole_loads(problem: Problem) -> list[str]:
    """Nibbles are padded to whole loads, so with them only a 16-bit x sets the rule."""
    if problem.w.format not in ("fp8_block", "int8"):
        return needs_whole_vectors("K", problem.k)
    if problem.k % VECTOR_BYTES == 0:
        return []
    return [f"K needs to be a multiple of {VECTOR_BYTES} in 8 bits, not {problem.k}"]
