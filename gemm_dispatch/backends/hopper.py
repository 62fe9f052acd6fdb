"""The `hopper` backend: the persistent TMA + wgmma kernel."""

from __future__ import annotations

from typing import Any

from gemm_dispatch.backends import composed, hopper_layer
from gemm_dispatch.backends.base import LayerKernel
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.hopper_model import VARIANTS, estimate_us
from gemm_dispatch.backends.native import (
    NativeBackend,
    needs_alignment,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_plain_weights,
    needs_whole_vectors,
)
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import HALF_DTYPES, Device, Problem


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
        if reasons := needs_plain_weights(problem):
            return reasons
        return [
            *needs_dtype(problem, HALF_DTYPES),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=True),
            *needs_layout("out", problem.out),
            *needs_alignment("x", problem.x),
            *needs_alignment("weights", problem.w),
            *needs_alignment("out", problem.out),
            *needs_whole_vectors("N", problem.n),
            *needs_countable_tiles(problem, 32, 32),
            *(["out needs a row stride below 2^33"] if problem.out.row >= 2**33 else []),
        ]

    def candidates(self, problem: Problem) -> dict[str, float]:
        return {name: estimate_us(problem, variant) for name, variant in VARIANTS.items()}

    def plan(self, shape: Any, candidate: str) -> Any:
        return kernels().plan_hopper(shape, *VARIANTS[candidate])

    def layer_candidates(self, problem: LayerProblem) -> dict[str, float]:
        return hopper_layer.candidates(self, problem) | super().layer_candidates(problem)

    def every_layer_candidate(self, problem: LayerProblem) -> list[str]:
        """Each fused kernel that takes `problem` at least once, however slow, and the rest."""
        return [*hopper_layer.every_kernel(self, problem), *super().layer_candidates(problem)]

    def prepare_layer(self, problem: LayerProblem, candidate: str) -> LayerKernel:
        if candidate.startswith(composed.PREFIX):
            return super().prepare_layer(problem, candidate)
        return hopper_layer.prepare(self, problem, candidate)
