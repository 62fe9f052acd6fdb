"""The expert layers on the Hopper kernel, with the activation inside the first GEMM."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from torch import Tensor

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import PLAIN, Kernel
from gemm_dispatch.backends.hopper import tiles
from gemm_dispatch.backends.hopper.fp32_scales import has_fp32_scales, narrowed, with_narrow_scales
from gemm_dispatch.backends.hopper.gemm import HopperGemm, is_unaligned
from gemm_dispatch.backends.hopper.model import estimate_us
from gemm_dispatch.backends.hopper.tiles import Variant, native_variant
from gemm_dispatch.backends.layer import chunks
from gemm_dispatch.backends.layer.direct import DirectFamily, one_row_each
from gemm_dispatch.backends.layer.paired import Estimates
from gemm_dispatch.backends.layer.sorting import FirstHalf, SortingFamily, rows_in_order
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.launch import address, addresses, launcher, weights_addresses
from gemm_dispatch.backends.native.shapes import native_activation, native_shape
from gemm_dispatch.backends.steps.compiled import CompiledSteps
from gemm_dispatch.backends.steps.protocol import Order, Steps
from gemm_dispatch.backends.steps.quantize import empty_rows, quantize_rows
from gemm_dispatch.formats import FORMATS, activation_format, contiguous_rows, kernels_format
from gemm_dispatch.layer_problem import LayerProblem, LayerTensors
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Array, Problem, Scaled

_DIRECT_FIRSTS, _DIRECT_SECONDS = (
    tiles.variants(PLAIN, "kPairs"),
    tiles.variants(PLAIN, "kWeightedSum"),
)
_ONE_ROW_TILE_US = 0.05
_FP8_BLOCK = FORMATS["fp8_block"].block_rows
_FIRST_OPERANDS = "x x_scales w w_scales w_extra out out_scales bias counts row_tokens row_weights"


class Sorted(SortingFamily):
    """The first GEMM activates. Its loader gathers the tokens, unless they are `_copied` for it."""

    kind = "sorted"

    def __init__(self, gemm: HopperGemm) -> None:
        super().__init__(gemm, {variant.name for variant, _ in tiles.LISTED}, gemm.names)

    def limits(self, problem: LayerProblem) -> list[str]:
        return _fusing_limits(problem)

    def halves(self, problem: LayerProblem) -> tuple[Collection[str], Collection[str]]:
        return _first_variants(problem), self.gemm.variants(chunks.layer_gemms(problem)[1])

    def halves_us(self, problem: LayerProblem) -> tuple[Estimates, Estimates, float]:
        (first, second), count = _gemms(problem), chunks.chunk_count(problem)
        quantizing_us = chunks.quantizing_us(problem, second)
        tokens_us = chunks.quantizing_us(problem, first) / problem.top_k
        firsts = {
            name: count * estimate_us(first, variant, gathers=not variant.is_copied)
            + (chunks.gathering_us(problem) if variant.is_copied else tokens_us)
            + (0 if _quantizes(problem, variant) else quantizing_us)
            for name, variant in _first_variants(problem).items()
        }
        return firsts, self.gemm_us(problem, second), chunks.sort_and_combine_us(problem)

    def join(self, problem: LayerProblem, first: str, second: str) -> Kernel:
        variant = _first_variants(problem)[first]
        steps = CompiledSteps(
            chunks.chunk_of(problem),
            gathers=variant.is_copied,
            activates=False,
            counts_valid=bool(activation_format(problem.w2.format))
            and not _quantizes(problem, variant),
        )
        return self.around(problem, steps, _activating_gemm(problem, variant, steps), second)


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


def _gemms(problem: LayerProblem) -> tuple[Problem, Problem]:
    """No kernel activates after the first, so nothing needs the rows of invalid pairs."""
    first, second = chunks.layer_gemms(problem)
    assert first.counts
    return first.but(counts=first.counts._replace(zeroes_tail=False)), second


def _fusing_limits(problem: LayerProblem) -> list[str]:
    x, gating = problem.x, problem.activation.gating
    if problem.w13.format:
        # A slab's gates share one block's scale, and 8-bit rows are gathered 16 values at a time.
        is_whole = problem.intermediate % 32 == 0 and problem.hidden % 16 == 0
        takes_w13 = is_whole and problem.w13.layout == "row"
    else:
        takes_w13 = problem.w13.layout == "row" or gating != "none"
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


def _quantizes(problem: LayerProblem, variant: Variant) -> bool:
    """Whether its epilogue writes the format of `x`, which takes a block of gates and their ups."""
    is_blocked = kernels_format(problem.w13.format) == "fp8_block"
    return is_blocked and variant.cols == 256 and problem.activation.width == 2


def _first_variants(problem: LayerProblem) -> dict[str, Variant]:
    (first, second), gating = chunks.layer_gemms(problem), problem.activation.gating
    formats, is_transposed = (first.w.format, first.x.format), first.w.layout == "col"
    transposed_use = "kGatherHalves" if gating == "halves" else "kGatherKN"
    listed = tiles.variants(formats, transposed_use if is_transposed else "kGather", most_blocks=1)
    if not is_transposed and gating != "none":
        blocks = problem.device.multiprocessors
        listed = listed | tiles.variants(formats, "kCopied", most_blocks=min(blocks, 2))
    # A wide tile takes a block of gates and one of ups, and rounds their scales in another order.
    has_whole_blocks = gating == "halves" and problem.intermediate % _FP8_BLOCK == 0
    may_be_wide = has_whole_blocks and not problem.batch_invariant
    return {
        name: variant
        for name, variant in listed.items()
        if may_be_wide or variant.mainloop != "kWideFp8"
        if second.x.format == first.x.format or not _quantizes(problem, variant)
    }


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


def _first_shape(problem: LayerProblem, variant: Variant) -> Any:
    """Unless they are copied, its `x` is the tokens themselves. Its `out` is the activations."""
    (first, second), x = _gemms(problem), problem.x
    if variant.is_copied:
        x = first.x
    elif x.format != first.x.format:
        tokens = chunks.chunk_of(problem).tokens
        x = contiguous_rows(tokens, problem.hidden, problem.dtype, first.x.format)
    out = contiguous_rows(second.rows, second.k, problem.dtype)
    in_memory = first.but(k=first.k // problem.top_k, n=second.k)  # choices share a row of x
    gemm = with_narrow_scales(first).but(x=x, out=out)
    return native_shape(gemm, streams_weights=cost.streams_weights(in_memory))


def _activating_gemm(problem: LayerProblem, variant: Variant, steps: Steps) -> FirstHalf:
    first, second = chunks.layer_gemms(problem)
    x_format, out_format, size = first.x.format, second.x.format, (second.rows, second.k)
    to_quantize = None if problem.x.format else x_format
    plan = kernels().plan_hopper_gathered(
        _first_shape(problem, variant),
        native_activation(problem.activation),
        native_variant(variant),
    )
    launch = launcher(plan, problem.device, _FIRST_OPERANDS)
    written_format = x_format if _quantizes(problem, variant) else None
    narrows = has_fp32_scales(first)

    def run(call: LayerTensors, order: Order) -> Array:
        if variant.is_copied:
            rows = rows_in_order(steps, call.hidden, x_format, order.row_tokens, None)
        else:
            rows = quantize_rows(call.hidden, to_quantize) if to_quantize else call.hidden
        w13 = narrowed(first, call.w13) if narrows else call.w13
        activated = (
            Scaled(*empty_rows(call.out, written_format, size))
            if written_format
            else call.out.new_empty(size=size)
        )
        arrays = *addresses(rows), *weights_addresses(w13), *addresses(activated)
        row_tokens = 0 if variant.is_copied else order.row_tokens.data_ptr()
        row_weights = address(order.row_weights) if problem.weighs_inputs else 0
        launch(*arrays, address(call.w13_bias), order.counts.data_ptr(), row_tokens, row_weights)
        if out_format and isinstance(activated, Tensor):
            return quantize_rows(activated, out_format, order.valid)
        return activated

    return run
