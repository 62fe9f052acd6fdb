"""The sorted layer on the `mma` kernel, any of whose tiles can gather and activate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gemm_dispatch.backends.layer.chunks import layer_gemms
from gemm_dispatch.backends.layer.fused import CANNOT_FUSE, SortedFamily
from gemm_dispatch.backends.mma.gemm import MmaGemm, needs_near_rows
from gemm_dispatch.backends.mma.tiles import Tile
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Problem


class Sorted(SortedFamily[Tile]):
    def __init__(self, gemm: MmaGemm) -> None:
        super().__init__(gemm, gemm.names, gemm.names)

    def limits(self, problem: LayerProblem) -> list[str]:
        w13 = problem.w13
        # A thread has two neighbouring gates, and packed weights' scales come a vector at a time.
        run = VECTOR_BYTES if w13.format and FORMATS[w13.format].is_packed else 2
        can_pair = problem.activation.gating != "halves" or (
            w13.layout == "row" and problem.intermediate % run == 0
        )
        can_gather = problem.x.layout == "row" and not needs_near_rows(problem.x)
        can_fuse = problem.multiplies and can_pair and can_gather
        return [] if can_fuse and problem.dtype in HALF_DTYPES else [CANNOT_FUSE]

    def first_variants(self, problem: LayerProblem) -> Mapping[str, Tile]:
        return self.gemm.variants(layer_gemms(problem)[0])

    def first_us(self, gemm: Problem, variant: Tile) -> float:
        return self.gemm.estimate_us(gemm, variant)

    def plan_first(self, shape: Any, activation: Any, variant: Tile) -> Any:
        return kernels().plan_mma_gathered(shape, activation, variant.rows, variant.cols)
