"""The expert layer on the Hopper kernel, with the activation inside the first GEMM.

`sorted_` kernels gather their tokens in that GEMM's loader. `direct_` kernels, for decode, read the
router's ids in both GEMMs and sum in the second: two launches in all.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.backends import cost, direct_layer, layer
from gemm_dispatch.backends.base import Backend, LayerKernel
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.hopper_model import (
    Variant,
    estimate_us,
    gathering_variants,
    is_unaligned,
)
from gemm_dispatch.backends.layer_steps import native_choices
from gemm_dispatch.backends.native import gemm_addresses, launcher, native_shape
from gemm_dispatch.backends.quantize import empty_rows, quantize_rows
from gemm_dispatch.formats import contiguous_rows, quantized_rows
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Array, Problem, Scaled

_DIRECT_FIRST = Variant(8, 64)
_DIRECT_SECONDS = {variant.name: variant for variant in (Variant(8, 32), _DIRECT_FIRST)}
_ONE_ROW_TILE_US = 0.05


def candidates(backend: Backend, problem: LayerProblem, every_pair: bool) -> dict[str, float]:
    if not _can_fuse(problem):
        return {}
    first, second = layer.layer_gemms(problem)
    steps_us, chunks = layer.sort_and_combine_us(problem), layer.chunk_count(problem)
    steps_us += layer.quantizing_us(problem, first) / problem.top_k
    gathering = {
        name: chunks * estimate_us(first, variant)
        + (0 if _quantizes(first, variant) else layer.quantizing_us(problem, second))
        for name, variant in _gathering_variants(problem).items()
    }
    downs = layer.to_pair(backend.candidates(second), every_pair)
    estimates = {
        f"sorted_{up}+{down}": steps_us + up_us + chunks * down_us
        for up, up_us in layer.to_pair(gathering, every_pair)
        for down, down_us in downs
    }
    if _can_go_direct(problem):
        for down, variant in _DIRECT_SECONDS.items():
            estimates[f"direct_{_DIRECT_FIRST.name}+{down}"] = _direct_us(problem, variant)
    return estimates


def prepare(backend: Backend, problem: LayerProblem, candidate: str) -> LayerKernel:
    kind, _, gemms = candidate.partition("_")
    up, down = gemms.split("+")
    with torch.cuda.device(problem.device.handle):
        if kind == "direct":
            return _direct_layer(problem, _DIRECT_SECONDS[down])
        second = backend.prepare(layer.layer_gemms(problem)[1], down)
        first = _gathering_gemm(problem, _gathering_variants(problem)[up])
        return layer.sorted_layer(problem, first, second)


def _can_fuse(problem: LayerProblem) -> bool:
    """What the composed layer's GEMMs do not already require."""
    x, gating = problem.x, problem.activation.gating
    if problem.w13.format:
        # A slab's gates share one block's scale, and 8-bit rows are gathered 16 values at a time.
        is_whole = problem.intermediate % 32 == 0 and problem.hidden % 16 == 0
        takes_w13 = is_whole and problem.w13.layout == "row" and gating != "none"
    else:
        takes_w13 = problem.w13.layout == "row" or gating == "interleaved"
    return (
        takes_w13
        and not any(map(is_unaligned, layer.layer_gemms(problem)))
        and problem.dtype in HALF_DTYPES
        and x.layout == "row"
        and x.alignment == VECTOR_BYTES
        and problem.tokens * x.row < 2**35  # the gather counts 16-byte vectors in 32 bits
        and problem.intermediate % 8 == 0
    )


def _can_go_direct(problem: LayerProblem) -> bool:
    return direct_layer.suits(problem) and not problem.is_quantized


def _quantizes(first: Problem, variant: Variant) -> bool:
    """Whether its epilogue writes `fp8_block`, which takes a tile with whole blocks of outputs."""
    return first.w.format == "fp8_block" and variant.cols == 256


def _gathering_variants(problem: LayerProblem) -> dict[str, Variant]:
    first, second = layer.layer_gemms(problem)
    return {
        name: variant
        for name, variant in gathering_variants(first.w).items()
        if second.x.format == "fp8_block" or not _quantizes(first, variant)
    }


def _direct_us(problem: LayerProblem, down: Variant) -> float:
    first, second = layer.layer_gemms(problem)
    # Each pair streams its own weights, like a batch of one-row GEMMs.
    first = replace(first, groups=problem.rows, rows=1, counts=None)
    # A block walks all of a token's choices, as if their weights lay end to end along K.
    second = replace(second, groups=problem.tokens, rows=1, k=problem.top_k * second.k, counts=None)
    blocks = problem.tokens * math.ceil(problem.hidden / down.cols)
    waves = math.ceil(blocks / problem.device.multiprocessors)
    return (
        estimate_us(first, _DIRECT_FIRST)
        + estimate_us(second, down)
        + waves * problem.top_k * _ONE_ROW_TILE_US
        + (waves - 1) * cost.LAUNCH_US / 2
    )


def _activation(problem: LayerProblem) -> Any:
    return getattr(kernels().Activation, problem.activation.name)


def _gathering_gemm(problem: LayerProblem, variant: Variant) -> layer.FirstHalf:
    first, second = layer.layer_gemms(problem)
    x_format, out_format = first.x.format, second.x.format
    tokens, size = layer.chunk_of(problem).tokens, (second.rows, second.k)
    x = quantized_rows(x_format, tokens, problem.hidden) if x_format else problem.x
    out = contiguous_rows(*size, problem.dtype)
    # In memory a token's choices share one row of x, and out has only the activations.
    in_memory = replace(first, k=first.k // problem.top_k, n=second.k)
    shape = native_shape(
        replace(first, x=x, out=out), streams_weights=cost.streams_weights(in_memory)
    )
    plan = kernels().plan_hopper_gathered(
        shape, _activation(problem), variant.rows, variant.cols, variant.on_demand
    )
    launch, quantizes = launcher(plan, problem.device.handle.index), _quantizes(first, variant)

    def run(
        hidden: Tensor, w13: Array, bias: Tensor | None, counts: Tensor, row_tokens: Tensor
    ) -> Array:
        rows = quantize_rows(hidden, x_format) if x_format else hidden
        activated = (
            Scaled(*empty_rows(hidden, "fp8_block", size))
            if quantizes
            else hidden.new_empty(size=size)
        )
        launch(*gemm_addresses(rows, w13, bias, counts, activated), row_tokens.data_ptr())
        if out_format and isinstance(activated, Tensor):
            return quantize_rows(activated, out_format)
        return activated

    return run


def _direct_layer(problem: LayerProblem, down: Variant) -> LayerKernel:
    (first, second), choices = direct_layer.native_shapes(problem), native_choices(problem)
    up_plan = kernels().plan_hopper_pairs(first, _activation(problem), choices)
    down_plan = kernels().plan_hopper_weighted_sum(second, choices, down.cols)
    return direct_layer.chained(problem, up_plan, down_plan)
