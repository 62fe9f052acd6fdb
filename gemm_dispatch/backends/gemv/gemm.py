"""The `gemv` backend's GEMM."""

from __future__ import annotations

from typing import Any

from gemm_dispatch.backends.contract import FP8
from gemm_dispatch.backends.gemv import model
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.gemm import NativeGemm
from gemm_dispatch.backends.native.limits import (
    half_dtypes,
    needs_alignment,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_whole_vectors,
)
from gemm_dispatch.backends.native.shapes import native_shape
from gemm_dispatch.problem import VECTOR_BYTES, Problem

_INVARIANT_SPLIT = 4


class Gemv(NativeGemm[int]):
    formats, names = model.ROW_MAJOR, model.K_SPLITS

    def limits(self, problem: Problem) -> list[str]:
        is_fp8 = (problem.w.format, problem.x.format) in FP8
        load = VECTOR_BYTES // 2 if is_fp8 else VECTOR_BYTES
        return [
            *([] if problem.x.format else needs_dtype(problem, half_dtypes(problem))),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=not problem.w.format),
            *needs_alignment("x", problem.x, load),
            *needs_alignment("weights", problem.w, load),
            *_needs_whole_loads(problem, load),
            *_needs_large_groups(problem),
            *(needs_whole_vectors("N", problem.n) if problem.w.layout == "col" else []),
            *needs_countable_tiles(problem, model.ROWS, model.COLS),
        ]

    def variants(self, problem: Problem) -> dict[str, int]:
        return {
            name: ways
            for name, ways in model.K_SPLITS.items()
            if ways == _INVARIANT_SPLIT or not problem.batch_invariant
        }

    def estimate_us(self, problem: Problem, variant: int) -> float:
        return model.estimate_us(problem, variant)

    def plan(self, problem: Problem, shape: Any, name: str) -> Any:
        if problem.out.alignment < VECTOR_BYTES:  # only the inputs' is to narrow its loads
            shape = native_shape(problem.but(out=problem.out._replace(alignment=VECTOR_BYTES)))
        return kernels().plan_gemv(shape, model.K_SPLITS[name])


def _needs_whole_loads(problem: Problem, load: int) -> list[str]:
    """Packed weights are padded to whole loads, so x sets the rule."""
    if not problem.x.format:
        return needs_whole_vectors("K", problem.k)
    if problem.k % load == 0:
        return []
    return [f"K needs to be a multiple of {load} in 8 bits, not {problem.k}"]


def _needs_large_groups(problem: Problem) -> list[str]:
    """An mma sums across 128 of K, and the scale of `int4_fp8` multiplies that sum."""
    scheme = problem.w.quantization
    if scheme and scheme.format == "int4_fp8" and 0 < scheme.group_size < 128:
        return [f"int4_fp8 needs groups of 128 or a whole row, not {scheme.group_size}"]
    return []
