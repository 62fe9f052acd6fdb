"""The pre-norm GEMM's kernel, which `hopper` feeds with TMA and `gemv` with its own threads."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.base import PrenormKernel
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.native import launcher, native_shape
from gemm_dispatch.prenorm_problem import PART_BLOCK, PrenormProblem

_STRIP_ROWS, _MOST_COLS = 16, 32


class Prenorm(NamedTuple):
    """One backend's instance of the kernel."""

    backend: str
    most_rows: int
    slowdown: float
    """Against the memory's roofline."""

    def candidates(self, problem: PrenormProblem) -> dict[str, float]:
        _, ways = self._grid(problem)
        read = problem.k * (2 * problem.rows + 4 * problem.n)
        streaming_us = self.slowdown * read / cost.dram_bytes_per_us(problem.device)
        return {"prenorm": cost.LAUNCH_US * (1 + (ways > 1)) + streaming_us}

    def prepare(self, problem: PrenormProblem) -> PrenormKernel:
        card, squares = problem.device.handle.index, (problem.squares.group, problem.squares.row)
        plan = getattr(kernels(), f"plan_{self.backend}_prenorm")
        with torch.cuda.device(card):
            launch = launcher(plan(native_shape(problem), *squares, *self._grid(problem)), card)

        def run(a: Tensor, b: Tensor, d: Tensor, s: Tensor) -> None:
            if torch._C._cuda_getDevice() != card:
                with torch.cuda.device(card):
                    return run(a, b, d, s)
            launch(a.data_ptr(), b.data_ptr(), 0, 0, d.data_ptr(), 0, 0, s.data_ptr())

        return run

    def _grid(self, problem: PrenormProblem) -> tuple[int, int]:
        """A tile's rows, and the blocks that share one part of K.

        It fills whole waves of blocks: by splitting K if tiles are few, then by shortening them.
        """
        wave, rows = problem.device.multiprocessors, max(problem.rows, 1)
        per_row_tile = problem.groups * max(math.ceil(problem.n / _MOST_COLS), 1)
        tiles = math.ceil(rows / self.most_rows) * per_row_tile
        ways = max(min(wave // tiles, math.ceil(problem.k / problem.groups / PART_BLOCK)), 1)
        row_tiles = math.ceil(tiles * ways / wave) * wave // (per_row_tile * ways)
        return max(math.ceil(rows / row_tiles), _STRIP_ROWS), ways
