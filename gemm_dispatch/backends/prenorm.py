"""The pre-norm GEMM's kernel, which `hopper` feeds with TMA and `gemv` with its own threads."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import Family, Kernel
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.launch import launcher, on_card
from gemm_dispatch.backends.native.limits import needs_countable_tiles
from gemm_dispatch.backends.native.shapes import native_shape
from gemm_dispatch.prenorm_problem import PART_BLOCK, PrenormProblem

_STRIP_ROWS = 16
_FEWEST_COLS, _MOST_COLS = 24, 32


@dataclass(eq=False)
class Prenorm(Family[PrenormProblem]):
    """One backend's instance of the kernel."""

    planner: str
    """In the extension."""
    slowdown: float
    """Against the memory's roofline."""
    most_rows: int
    """Of a tile."""
    limits: Callable[[PrenormProblem], list[str]] = lambda problem: []

    kind, solves = "prenorm", PrenormProblem

    def refusals(self, problem: PrenormProblem) -> list[str]:
        return self.limits(problem) + needs_countable_tiles(problem, _STRIP_ROWS, _FEWEST_COLS)

    def offers(self, problem: PrenormProblem, name: str) -> bool:
        return name == self.kind

    def estimates(self, problem: PrenormProblem) -> dict[str, float]:
        _, ways = self._grid(problem)
        read = problem.k * (2 * problem.rows + 4 * problem.n)
        streaming_us = self.slowdown * read / cost.dram_bytes_per_us(problem.device)
        return {self.kind: cost.LAUNCH_US * (1 + (ways > 1)) + streaming_us}

    def prepare(self, problem: PrenormProblem, name: str) -> Kernel:
        device, squares = problem.device, (problem.squares.group, problem.squares.row)
        make_plan = on_card(device, getattr(kernels(), self.planner))
        plan = make_plan(native_shape(problem), *squares, *self._grid(problem))
        launch = launcher(plan, device, "x w out squares")

        def run(a: Tensor, b: Tensor, d: Tensor, s: Tensor) -> None:
            launch(a.data_ptr(), b.data_ptr(), d.data_ptr(), s.data_ptr())

        return on_card(device, run)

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
