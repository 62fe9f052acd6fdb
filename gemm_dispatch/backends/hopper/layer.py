"""The expert layers on the Hopper kernel, with the activation inside the first GEMM."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from torch import Tensor

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import PLAIN, Kernel
from gemm_dispatch.backends.hopper import tiles
from gemm_dispatch.backends.hopper.gemm import HopperGemm, is_unaligned
from gemm_dispatch.backends.hopper.model import estimate_us
from gemm_dispatch.backends.hopper.tiles import Variant, native_variant
from gemm_dispatch.backends.layer import chunks
from gemm_dispatch.backends.layer.direct import DirectFamily, one_row_each
from gemm_dispatch.backends.layer.paired import Estimates
from gemm_dispatch.backends.layer.sorting import FirstHalf, SortingFamily
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.launch import address, addresses, launcher
from gemm_dispatch.backends.native.shapes import native_activation, native_shape
from gemm_dispatch.backends.steps.compiled import CompiledSteps
from gemm_dispatch.backends.steps.protocol import Order
from gemm_dispatch.backends.steps.quantize import empty_rows, quantize_rows
from gemm_dispatch.formats import contiguous_rows
from gemm_dispatch.layer_problem import LayerProblem, LayerTensors
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Array, Problem, Scaled

_DIRECT_FIRSTS, _DIRECT_SECONDS = (
    tiles.variants(PLAIN, "kPairs"),
    tiles.variants(PLAIN, "kWeightedSum"),
)
_ONE_ROW_TILE_US = 0.05


class Sorted(SortingFamily):
    """The first GEMM's loader gathers the tokens."""

    kind = "sorted"

    def __init__(self, gemm: HopperGemm) -> None:
        super().__init__(gemm, gemm.names, gemm.names)

    def limits(self, problem: LayerProblem) -> list[str]:
        return _fusing_limits(problem)

    def halves(self, problem: LayerProblem) -> tuple[Collection[str], Collection[str]]:
        return _gathering_variants(problem), self.gemm.variants(chunks.layer_gemms(problem)[1])

    def halves_us(self, problem: LayerProblem) -> tuple[Estimates, Estimates, float]:
        (first, second), count = chunks.layer_gemms(problem), chunks.chunk_count(problem)
        quantizing_us = chunks.quantizing_us(problem, second)
        gathering = {
            name: count * estimate_us(first, variant)
            + (0 if _quantizes(first, variant) else quantizing_us)
            for name, variant in _gathering_variants(problem).items()
        }
        steps_us = (
            chunks.sort_and_combine_us(problem)
            + chunks.quantizing_us(problem, first) / problem.top_k
        )
        return gathering, self.gemm_us(problem, second), steps_us

    def join(self, problem: LayerProblem, first: str, second: str) -> Kernel:
        steps = CompiledSteps(chunks.chunk_of(problem), is_fused=True)
        return self.around(
            problem, steps, _gathering_gemm(problem, _gathering_variants(problem)[first]), second
        )


class Direct(DirectFamily):
    weight_formats = (None,)

    def __init__(self, gemm: HopperGemm) -> None:
        super().__init__(gemm, _DIRECT_FIRSTS, _DIRECT_SECONDS)

    def limits(self, problem: LayerProblem) -> list[str]:
        return super().limits(problem) or _fusing_limits(problem)

    def halves_us(self, problem: LayerProblem) -> tuple[Estimates, Estimates, float]:
        first = one_row_each(chunks.layer_gemms(problem)[0])
        return (
            {name: estimate_us(first, variant) for name, variant in _DIRECT_FIRSTS.items()},
            {name: _weighted_sum_us(problem, variant) for name, variant in _DIRECT_SECONDS.items()},
            0,
        )

    def plan_first(self, shape: Any, activation: Any, choices: Any, name: str) -> Any:
        return kernels().plan_hopper_pairs(
            shape, activation, choices, native_variant(_DIRECT_FIRSTS[name])
        )

    def plan_second(self, shape: Any, choices: Any, name: str) -> Any:
        return kernels().plan_hopper_weighted_sum(
            shape, choices, native_variant(_DIRECT_SECONDS[name])
        )


def _fusing_limits(problem: LayerProblem) -> list[str]:
    x, gating = problem.x, problem.activation.gating
    if problem.w13.format:
        # A slab's gates share one block's scale, and 8-bit rows are gathered 16 values at a time.
        is_whole = problem.intermediate % 32 == 0 and problem.hidden % 16 == 0
        takes_w13 = is_whole and problem.w13.layout == "row" and gating != "none"
    else:
        takes_w13 = problem.w13.layout == "row" or gating == "interleaved"
    can_fuse = (
        problem.multiplies
        and takes_w13
        and not any(map(is_unaligned, chunks.layer_gemms(problem)))
        and problem.dtype in HALF_DTYPES
        and x.layout == "row"
        and x.alignment == VECTOR_BYTES
        and problem.tokens * x.row < 2**35  # the gather counts 16-byte vectors in 32 bits
        and problem.intermediate % 8 == 0
    )
    return [] if can_fuse else ["cannot activate in the first GEMM at these sizes and layouts"]


def _quantizes(first: Problem, variant: Variant) -> bool:
    """Whether its epilogue writes the format of `x`, which takes whole blocks of outputs."""
    return first.x.format == "fp8_block" and variant.cols == 256


def _gathering_variants(problem: LayerProblem) -> dict[str, Variant]:
    first, second = chunks.layer_gemms(problem)
    use = "kGatherKN" if first.w.layout == "col" else "kGather"
    listed = tiles.variants((first.w.format, first.x.format), use, most_blocks=1)
    if second.x.format == first.x.format:
        return listed
    return {name: variant for name, variant in listed.items() if not _quantizes(first, variant)}


def _weighted_sum_us(problem: LayerProblem, variant: Variant) -> float:
    # A block walks all of a token's choices, as if their weights lay end to end along K.
    gemm = chunks.layer_gemms(problem)[1]
    gemm = gemm.but(groups=problem.tokens, rows=1, k=problem.top_k * gemm.k, counts=None)
    blocks = problem.tokens * math.ceil(problem.hidden / variant.cols)
    waves = math.ceil(blocks / problem.device.multiprocessors)
    return (
        estimate_us(gemm, variant)
        + waves * problem.top_k * _ONE_ROW_TILE_US
        + (waves - 1) * cost.LAUNCH_US / 2
    )


def _gathering_gemm(problem: LayerProblem, variant: Variant) -> FirstHalf:
    first, second = chunks.layer_gemms(problem)
    x_format, out_format, size = first.x.format, second.x.format, (second.rows, second.k)
    tokens = chunks.chunk_of(problem).tokens
    to_quantize = None if problem.x.format else x_format
    x = (
        contiguous_rows(tokens, problem.hidden, problem.dtype, x_format)
        if to_quantize
        else problem.x
    )
    out = contiguous_rows(*size, problem.dtype)
    # In memory a token's choices share one row of x, and out has only the activations.
    in_memory = first.but(k=first.k // problem.top_k, n=second.k)
    shape = native_shape(first.but(x=x, out=out), streams_weights=cost.streams_weights(in_memory))
    plan = kernels().plan_hopper_gathered(
        shape, native_activation(problem.activation), native_variant(variant)
    )
    launch = launcher(
        plan, problem.device, "x x_scales w w_scales out out_scales bias counts row_tokens"
    )
    written_format = x_format if _quantizes(first, variant) else None

    def run(call: LayerTensors, order: Order) -> Array:
        rows = quantize_rows(call.hidden, to_quantize) if to_quantize else call.hidden
        activated = (
            Scaled(*empty_rows(call.out, written_format, size))
            if written_format
            else call.out.new_empty(size=size)
        )
        arrays = *addresses(rows), *addresses(call.w13), *addresses(activated)
        launch(
            *arrays, address(call.w13_bias), order.counts.data_ptr(), order.row_tokens.data_ptr()
        )
        if out_format and isinstance(activated, Tensor):
            return quantize_rows(activated, out_format)
        return activated

    return run
