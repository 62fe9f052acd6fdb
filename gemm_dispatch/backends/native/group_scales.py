"""The scales of packed weights, for kernels that stage them in shared memory.

A stage has no room for int4's in fp32, so each call first rounds them to its dtype. Any kernel
rounds them so before it multiplies, and the result is the same.
"""

from __future__ import annotations

import torch

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import Kernel, V
from gemm_dispatch.backends.native.gemm import NativeGemm
from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.problem import VECTOR_BYTES, Array, Operand, Problem, Scaled


class StagingGemm(NativeGemm[V]):
    def prepare(self, problem: Problem, name: str) -> Kernel:
        return narrowing(problem, super().prepare(with_narrow_scales(problem), name))


def narrowing(gemm: Problem, run: Kernel) -> Kernel:
    """A kernel for `gemm`, from one for `with_narrow_scales` of it."""
    if has_fp32_scales(gemm):
        return lambda x, w, *rest: run(x, narrowed(gemm, w), *rest)
    return run


def needs_staged_scales(gemm: Problem) -> list[str]:
    if not (quantization := with_narrow_scales(gemm).w.quantization):
        return []
    reasons, parts = [], FORMATS[quantization.format].parts[1:]
    for part, own in zip(parts, (quantization.scales, *quantization.extras), strict=True):
        if part.is_by_column and (not own or own.layout != "col" or own.alignment != VECTOR_BYTES):
            reasons.append(f"packed {part.name} need to be stored as `quantize` stores them")
    return reasons


def has_fp32_scales(gemm: Problem) -> bool:
    weights = gemm.w.quantization
    return bool(
        weights and weights.scales_dtype == torch.float32 and FORMATS[weights.format].casts_scales
    )


def with_narrow_scales(gemm: Problem) -> Problem:
    """What the kernel is asked once `narrowed` has made its weights."""
    if not has_fp32_scales(gemm):
        return gemm
    assert gemm.w.quantization is not None
    per_vector = VECTOR_BYTES // gemm.dtype.itemsize
    pitch = per_vector * blocks(gemm.n, per_vector)
    scales = Operand(pitch * blocks(gemm.k, gemm.w.quantization.group_size), 1, pitch)
    quantization = gemm.w.quantization._replace(scales=scales, scales_dtype=gemm.dtype)
    return gemm.but(w=gemm.w._replace(quantization=quantization))


def narrowed(gemm: Problem, weights: Array) -> Scaled:
    assert isinstance(weights, Scaled) and weights.scales is not None and gemm.w.format
    part, wide = FORMATS[gemm.w.format].parts[1], weights.scales
    return weights._replace(scales=part.new(wide.shape, gemm.dtype, wide.device).copy_(wide))


def narrowing_us(gemm: Problem) -> float:
    if not gemm.w.quantization or not has_fp32_scales(gemm):
        return 0
    scales = gemm.groups * gemm.n * blocks(gemm.k, gemm.w.quantization.group_size)
    return 2 * cost.LAUNCH_US + 8 * scales / cost.dram_bytes_per_us(gemm.device)
