"""The `mma` backend's GEMM."""

from __future__ import annotations

from typing import Any

import torch

from gemm_dispatch.backends.cards import multiprocessor_of
from gemm_dispatch.backends.mma import model, tiles
from gemm_dispatch.backends.mma.tiles import Tile
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.group_scales import StagingGemm, needs_staged_scales
from gemm_dispatch.backends.native.limits import (
    half_dtypes,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_roundable_sizes,
)
from gemm_dispatch.problem import Operand, Problem


class MmaGemm(StagingGemm[Tile]):
    formats = tiles.MAINLOOPS
    names = frozenset(tile.name for tile in tiles.LISTED)

    def limits(self, problem: Problem) -> list[str]:
        is_integer = problem.w.format == "int8"
        return [
            *needs_dtype(
                problem, (*half_dtypes(problem), *(torch.float32, torch.int32) * is_integer)
            ),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=is_integer or not problem.w.format),
            *needs_layout("out", problem.out),
            *needs_near_rows(problem.x),
            *needs_staged_scales(problem),
            *needs_countable_tiles(problem, 16, 128),
            *needs_roundable_sizes(problem.n, problem.k),
        ]

    def variants(self, problem: Problem) -> dict[str, Tile]:
        formats = problem.w.format, problem.x.format
        return tiles.variants(formats, multiprocessor_of(problem.device).kilobytes)

    def estimate_us(self, problem: Problem, variant: Tile) -> float:
        return model.estimate_us(problem, variant)

    def plan(self, problem: Problem, shape: Any, name: str) -> Any:
        tile = self.variants(problem)[name]
        return kernels().plan_mma(shape, tile.rows, tile.cols)


def needs_near_rows(x: Operand) -> list[str]:
    """The kernel holds their distance, in bytes, in 32 bits."""
    return [] if x.row < 2**31 else ["x needs rows under 2^31 elements apart"]
