"""The `hopper` backend: the persistent TMA + wgmma kernel."""

from __future__ import annotations

from typing import Any

import torch

from gemm_dispatch.backends import composed, hopper_layer
from gemm_dispatch.backends.base import LayerKernel, PrenormKernel
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.hopper_model import (
    EVERY_VARIANT,
    estimate_us,
    is_unaligned,
    stores_directly,
    variants,
)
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
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Device, Problem

_PRENORM = Prenorm("hopper", most_rows=64, slowdown=1.03)


class HopperBackend(NativeBackend):
    name = "hopper"
    revision = 1
    min_capability = (9, 0)

    def missing(self, device: Device) -> str | None:
        if device.is_cuda and device.capability != (9, 0):
            return "needs compute capability 9.0, and {} has {}.{}".format(
                device.name, *device.capability
            )
        return super().missing(device)

    def refusals(self, problem: Problem) -> list[str]:
        format = problem.w.format
        wide = (torch.float32, torch.int32) if format == "int8" else ()
        return [
            *needs_dtype(problem, (*HALF_DTYPES, *wide)),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=format in (None, "int8")),
            *needs_layout("out", problem.out),
            *needs_alignment("x", problem.x),
            *needs_alignment("weights", problem.w, _weights_alignment(problem)),
            *_needs_of_stores(problem),
            *_needs_of_format(problem),
            *needs_countable_tiles(problem, 32, 32),
        ]

    def candidates(self, problem: Problem) -> dict[str, float]:
        return {
            name: estimate_us(problem, variant)
            for name, variant in variants(problem).items()
            # MPS can leave a process as few as two multiprocessors.
            if variant.multicast * variant.k_split <= problem.device.multiprocessors
            if variant.k_split == 1 or not problem.batch_invariant
        }

    def plan(self, shape: Any, candidate: str) -> Any:
        return kernels().plan_hopper(shape, *EVERY_VARIANT[candidate])

    def layer_candidates(self, problem: LayerProblem, every_pair: bool) -> dict[str, float]:
        fused = hopper_layer.candidates(self, problem, every_pair)
        if fused and problem.batch_invariant:
            return fused
        return fused | super().layer_candidates(problem, every_pair)

    def prepare_layer(self, problem: LayerProblem, candidate: str) -> LayerKernel:
        if candidate.startswith(composed.PREFIX):
            return super().prepare_layer(problem, candidate)
        return hopper_layer.prepare(self, problem, candidate)

    def prenorm_refusals(self, problem: PrenormProblem) -> list[str]:
        return [
            *needs_layout("a", problem.x),
            *needs_layout("b", problem.w),
            *needs_alignment("a", problem.x),
            *needs_alignment("b", problem.w),
            *([] if problem.n else ["b needs a row"]),
            *needs_countable_tiles(problem, 16, 24),
        ]

    def prenorm_candidates(self, problem: PrenormProblem) -> dict[str, float]:
        return _PRENORM.candidates(problem)

    def prepare_prenorm(self, problem: PrenormProblem, candidate: str) -> PrenormKernel:
        return _PRENORM.prepare(problem)


def _weights_alignment(problem: Problem) -> int:
    return 4 if problem.w.layout == "col" and not problem.w.format else VECTOR_BYTES


def _needs_of_stores(problem: Problem) -> list[str]:
    if stores_directly(problem) or is_unaligned(problem):
        return []
    return [
        *needs_alignment("out", problem.out),
        *needs_whole_vectors("N", problem.n),
        *(["out needs a row stride below 2^33"] if problem.out.row >= 2**33 else []),
    ]


def _needs_of_format(problem: Problem) -> list[str]:
    quantization = problem.w.quantization
    if quantization is None or quantization.format == "fp8_block":
        return []
    if quantization.format == "int8":
        is_ragged = problem.w.layout == "col" and problem.n % 16
        return [f"N needs to be a multiple of 16, not {problem.n}"] if is_ragged else []
    reasons, scales = [], quantization.scales
    if quantization.scales_dtype.itemsize > 2:
        reasons.append("int4 scales need a 16-bit dtype, which `weights.to(dtype)` gives them")
    if not scales or scales.layout != "col" or scales.alignment != VECTOR_BYTES:
        reasons.append("4-bit rows need several scales each, stored as `quantize` stores them")
    return reasons
