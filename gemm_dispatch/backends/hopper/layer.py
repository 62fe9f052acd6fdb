"""The expert layers on the Hopper kernel, with the activation inside the first GEMM."""

from __future__ import annotations

import math
from typing import Any

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import PLAIN
from gemm_dispatch.backends.hopper import tiles
from gemm_dispatch.backends.hopper.gemm import HopperGemm, is_unaligned
from gemm_dispatch.backends.hopper.model import estimate_us
from gemm_dispatch.backends.hopper.tiles import Variant, native_variant
from gemm_dispatch.backends.layer import chunks
from gemm_dispatch.backends.layer.direct import DirectFamily, one_row_each
from gemm_dispatch.backends.layer.fused import CANNOT_FUSE, SortedFamily
from gemm_dispatch.backends.layer.paired import Estimates
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.formats import FORMATS, kernels_format
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Problem

_DIRECT_FIRSTS, _DIRECT_SECONDS = (
    tiles.variants(PLAIN, "kPairs"),
    tiles.variants(PLAIN, "kWeightedSum"),
)
_ONE_ROW_TILE_US = 0.05
_FP8_BLOCK = FORMATS["fp8_block"].block_rows


class Sorted(SortedFamily[Variant]):
    def __init__(self, gemm: HopperGemm) -> None:
        super().__init__(gemm, {variant.name for variant, _ in tiles.LISTED}, gemm.names)

    def limits(self, problem: LayerProblem) -> list[str]:
        return _fusing_limits(problem)

    def first_variants(self, problem: LayerProblem) -> dict[str, Variant]:
        # Every new size asks twice, and none has an answer of its own.
        if "hopper firsts" not in problem.derived:
            problem.derived["hopper firsts"] = self._list_firsts(problem)
        return problem.derived["hopper firsts"]  # type: ignore[no-any-return]

    def _list_firsts(self, problem: LayerProblem) -> dict[str, Variant]:
        (first, second), gating = chunks.layer_gemms(problem), problem.activation.gating
        formats, is_transposed = (first.w.format, first.x.format), first.w.layout == "col"
        transposed_use = "kGatherHalves" if gating == "halves" else "kGatherKN"
        listed = tiles.variants(
            formats, transposed_use if is_transposed else "kGather", most_blocks=1
        )
        if not is_transposed and gating != "none":
            blocks = problem.device.multiprocessors
            listed = listed | tiles.variants(formats, "kCopied", most_blocks=min(blocks, 2))
        # A wide tile takes whole blocks of gates and ups, and rounds their scales in another order.
        has_whole_blocks = gating == "halves" and problem.intermediate % _FP8_BLOCK == 0
        may_be_wide = has_whole_blocks and not problem.batch_invariant
        return {
            name: variant
            for name, variant in listed.items()
            if may_be_wide or variant.mainloop != "kWideFp8"
            if second.x.format == first.x.format or not self.quantizes(problem, variant)
        }

    def first_us(self, gemm: Problem, variant: Variant) -> float:
        return estimate_us(gemm, variant, gathers=not variant.is_copied)

    def plan_first(self, shape: Any, activation: Any, variant: Variant) -> Any:
        return kernels().plan_hopper_gathered(shape, activation, native_variant(variant))

    def is_copied(self, variant: Variant) -> bool:
        return variant.is_copied

    def quantizes(self, problem: LayerProblem, variant: Variant) -> bool:
        """That takes a block of gates and their ups."""
        is_blocked = kernels_format(problem.w13.format) == "fp8_block"
        return is_blocked and variant.cols == 256 and problem.activation.width == 2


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
    return [] if can_fuse else [CANNOT_FUSE]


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
