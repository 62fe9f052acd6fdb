"""The `hopper` backend: the persistent TMA + wgmma kernel, and the model that picks its variant."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.native import (
    NativeBackend,
    needs_alignment,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_whole_vectors,
)
from gemm_dispatch.problem import HALF_DTYPES, Device, Problem


class Variant(NamedTuple):
    rows: int
    cols: int
    multicast: int = 1
    k_split: int = 1
    on_demand: bool = False
    """Whether blocks draw their tiles from a counter, rather than take them in turn."""

    @property
    def name(self) -> str:
        cluster = "_multicast" * (self.multicast > 1) + f"_split{self.k_split}" * (self.k_split > 1)
        return f"{self.rows}x{self.cols}{cluster}{'_dynamic' * self.on_demand}"


_SHORT, _TALL = ((32, 64), (64, 128)), ((256, 128), (192, 256))
VARIANTS = {
    variant.name: variant
    for variant in (
        *(Variant(*tile, on_demand=dealt) for tile in _SHORT + _TALL for dealt in (False, True)),
        *(Variant(*tile, k_split=ways) for tile in _SHORT for ways in (2, 4)),
        *(Variant(*tile, multicast=2, on_demand=True) for tile in _TALL),
    )
}


class HopperBackend(NativeBackend):
    name = "hopper"
    revision = 1

    def missing(self, device: Device) -> str | None:
        if device.is_cuda and device.capability != (9, 0):
            return "needs compute capability 9.0, and {} has {}.{}".format(
                device.name, *device.capability
            )
        return super().missing(device)

    def refusals(self, problem: Problem) -> list[str]:
        return [
            *needs_dtype(problem, HALF_DTYPES),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=True),
            *needs_layout("out", problem.out),
            *needs_alignment("x", problem.x),
            *needs_alignment("weights", problem.w),
            *needs_alignment("out", problem.out),
            *needs_whole_vectors("N", problem.n),
            *needs_countable_tiles(problem, *_SHORT[0]),
        ]

    def candidates(self, problem: Problem) -> dict[str, float]:
        return {name: _estimate_us(problem, variant) for name, variant in VARIANTS.items()}

    def plan(self, shape: Any, candidate: str) -> Any:
        return kernels().plan_hopper(shape, *VARIANTS[candidate])


def _estimate_us(problem: Problem, variant: Variant) -> float:
    tiles = cost.row_tiles(problem, variant.rows)
    rows = problem.total_rows / tiles
    tiles *= math.ceil(problem.n / variant.cols) * variant.k_split
    depth = problem.k / variant.k_split
    tensor = 2 * rows * variant.cols / cost.TENSOR_FLOPS_PER_US
    feed = 2 * (variant.cols + rows / variant.multicast) / 5e4
    waves = tiles / problem.device.multiprocessors
    busy = max(waves, 1) * (depth * max(tensor, feed) + 0.3 * variant.k_split)
    busy = max(busy, cost.memory_us(problem)) + 0.02 * busy
    return cost.LAUNCH_US + (busy * 0.99 + 1 if variant.on_demand else busy)
