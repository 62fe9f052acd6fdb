"""A stage has no room for int4's scales in fp32, so each call first rounds them to its dtype.

Any kernel rounds them so before it multiplies, and the result is the same.
"""

from __future__ import annotations

import torch

from gemm_dispatch.backends import cost
from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.problem import VECTOR_BYTES, Array, Operand, Problem, Scaled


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
