"""The `hopper` backend: the persistent TMA + wgmma kernel, and the model that picks its tile."""

from __future__ import annotations

from typing import Any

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

_A, _B = "64x128.128.4.16.64.2.2.1", "32x64.256.4.16.32.4.1.1"
_VARIANTS = {
    "64x128": (_A, 1, 1),
    "64x128_split4": (_A, 1, 4),
    "32x64": (_B, 1, 1),
    "32x64_multicast2": (_B, 2, 1),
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
            *needs_countable_tiles(problem, 32, 64),
        ]

    def candidates(self, problem: Problem) -> dict[str, float]:
        return {
            name: cost.LAUNCH_US + max(cost.memory_us(problem), cost.tensor_us(problem, 8))
            for name in _VARIANTS
        }

    def plan(self, shape: Any, candidate: str) -> Any:
        return kernels().plan_hopper(shape, *_VARIANTS[candidate])
