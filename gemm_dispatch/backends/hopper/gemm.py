"""The `hopper` backend's GEMM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gemm_dispatch.backends.hopper import model, tiles
from gemm_dispatch.backends.hopper.tiles import Variant
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.group_scales import StagingGemm, needs_staged_scales
from gemm_dispatch.backends.native.limits import (
    half_dtypes,
    needs_alignment,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_whole_vectors,
)
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Problem

_FEW_ROWS = 16


class HopperGemm(StagingGemm[Variant]):
    formats = tiles.FORMATS
    revisions: Mapping[str | None, int] = {"int4": 2, "mxfp4": 2, "int4_fp8": 2, "mxfp4_fp8": 2}
    names = frozenset(variant.name for variant, _ in tiles.LISTED if not variant.is_copied)

    def limits(self, problem: Problem) -> list[str]:
        w, is_integer = problem.w, _is_integer(problem)
        is_copied = w.layout == "col" and not w.format  # by threads, if TMA cannot
        reasons = [
            *needs_dtype(problem, half_dtypes(problem) + (torch.float32, torch.int32) * is_integer),
            *needs_layout("x", problem.x),
            *needs_layout("weights", w, transposable=is_integer or not w.format),
            *needs_layout("out", problem.out),
            *needs_alignment("x", problem.x),
            *needs_alignment("weights", w, 4 if is_copied else VECTOR_BYTES),
            *_needs_of_stores(problem),
            *needs_countable_tiles(problem, 32, 32),
        ]
        if is_integer and w.layout == "col" and problem.n % 16:
            reasons.append(f"N needs to be a multiple of 16, not {problem.n}")
        return reasons + needs_staged_scales(problem)

    def variants(self, problem: Problem) -> dict[str, Variant]:
        return tiles.variants(
            (problem.w.format, problem.x.format),
            *_uses(problem),
            most_blocks=problem.device.multiprocessors,  # MPS can leave a process as few as two
            splits_k=not problem.batch_invariant,
        )

    def estimate_us(self, problem: Problem, variant: Variant) -> float:
        return model.estimate_us(problem, variant)

    def plan(self, problem: Problem, shape: Any, name: str) -> Any:
        return kernels().plan_hopper(shape, tiles.native_variant(self.variants(problem)[name]))


def is_unaligned(problem: Problem) -> bool:
    """Whether it gets the plain kernels that store, and load `[K, N]` weights, without TMA."""
    return not problem.w.format and (problem.alignment < VECTOR_BYTES or problem.n % 8 != 0)


def _is_integer(problem: Problem) -> bool:
    return (problem.w.format, problem.x.format) in tiles.MAINLOOPS["kInt8"].formats


def _stores_directly(problem: Problem) -> bool:
    """Whether it gets the int8 kernels whose threads store their own sums, without TMA."""
    return _is_integer(problem) and not (problem.dtype in HALF_DTYPES and problem.w.layout == "row")


def _uses(problem: Problem) -> tuple[str, ...]:
    is_transposed = problem.w.layout == "col"
    if is_unaligned(problem):
        return ("kUnaligned",)
    if _stores_directly(problem):
        return ("kDirectStoresKN" if is_transposed else "kDirectStores",)
    if is_transposed and problem.rows <= _FEW_ROWS and not problem.counts:
        return "kGemmKN", "kFewRowsKN"
    return ("kGemmKN" if is_transposed else "kGemm",)


def _needs_of_stores(problem: Problem) -> list[str]:
    if _stores_directly(problem) or is_unaligned(problem):
        return []
    return [
        *needs_alignment("out", problem.out),
        *needs_whole_vectors("N", problem.n),
        *(["out needs a row stride below 2^33"] if problem.out.row >= 2**33 else []),
    ]
