"""The sorted layer whose combine trails its second GEMM, as `csrc/hopper/panels.h` explains."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
from torch import Tensor

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import Kernel
from gemm_dispatch.backends.hopper.layer import Sorted
from gemm_dispatch.backends.hopper.model import estimate_us
from gemm_dispatch.backends.hopper.tiles import MAINLOOPS, Variant, native_variant
from gemm_dispatch.backends.layer import chunks
from gemm_dispatch.backends.layer.paired import Estimates
from gemm_dispatch.backends.layer.sorting import Combine
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.group_scales import narrowing, with_narrow_scales
from gemm_dispatch.backends.native.launch import address, addresses, launcher, weights_addresses
from gemm_dispatch.backends.native.limits import needs_alignment, needs_layout
from gemm_dispatch.backends.native.shapes import native_choices, native_dtype, native_shape
from gemm_dispatch.backends.steps.protocol import Steps
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import Array, Problem

_PANEL_COLS = 256
"""`kPanelCols` in `csrc/hopper/panels.h`."""
_LINE_COLS, _MOST_CHOICES, _FEWEST_ROWS = 64, 16, 64
_OPERANDS = "x x_scales w w_scales w_extra bias counts out row_weights progress"

# Fitted to an H100 and an H200.
_COMBINED_BYTES_PER_US = 45e3
"""On one multiprocessor."""
_NARROW_SLOWDOWN, _WIDE_SLOWDOWN, _WIDENING_SLOWDOWN = 1.3, 1.56, 1.05
"""Of a GEMM that goes by panels, by its tile."""
_MARGIN, _WIDENING_MARGIN, _MOST_PERCENT = 1.8, 0.95, 40
"""Of the combine's share. One that falls behind loses its rows to memory, and never catches up."""
_TAIL_US, _DOUBT = 6.0, 1.04
"""The second leaves a tie to the sorted layer."""
_ALL_CACHED, _NONE_CACHED = 16 << 20, 32 << 20


class Trailed(Sorted):
    kind = "trailed"

    def limits(self, problem: LayerProblem) -> list[str]:
        is_whole = problem.hidden % _LINE_COLS == 0 and problem.top_k <= _MOST_CHOICES
        return [
            *super().limits(problem),
            *needs_layout("w2", problem.w2, transposable=not problem.w2.format),
            *needs_layout("out", problem.out),
            *needs_alignment("out", problem.out),
            *([] if is_whole else ["cannot combine by panels at these sizes"]),
        ]

    def halves(self, problem: LayerProblem) -> tuple[Collection[str], Collection[str]]:
        return self.first_variants(problem), self._seconds(chunks.layer_gemms(problem)[1])

    def gemm_us(self, problem: LayerProblem, gemm: Problem) -> Estimates:
        """Less the time of the combine that it replaces."""
        count, combine_us = chunks.chunk_count(problem), chunks.combine_us(problem)
        return {
            name: count * _both_us(problem, gemm, variant) - combine_us
            for name, variant in self._seconds(gemm).items()
        }

    def second_gemm(self, problem: LayerProblem, name: str) -> Kernel:
        gemm = chunks.layer_gemms(problem)[1]
        variant = self._seconds(gemm)[name]
        shape = native_shape(
            with_narrow_scales(gemm), spared_percent=_spared_percent(gemm, variant)
        )
        plan = kernels().plan_hopper(shape, native_variant(variant))
        launch = launcher(plan, problem.device, _OPERANDS)

        def multiply(x: Array, w: Array, *rest: Tensor | None) -> None:
            launch(*addresses(x), *weights_addresses(w), *map(address, rest))

        return narrowing(gemm, multiply)

    def combine(self, problem: LayerProblem, steps: Steps) -> Combine:
        chunk, card = chunks.chunk_of(problem), problem.device.handle.index
        trail = kernels().plan_hopper_trailing_combine(
            card, native_dtype(problem.dtype), native_choices(chunk), chunk.hidden, chunk.out.row
        )

        def combine(*tensors: Tensor | None) -> None:
            *inputs, out, progress = map(address, tensors)
            trail(torch._C._cuda_getCurrentRawStream(card), *inputs, progress, out)

        return Combine(combine, math.ceil(problem.hidden / _PANEL_COLS) + 1)

    def _seconds(self, gemm: Problem) -> dict[str, Variant]:
        """Dealt in turn, blocks would drift panels apart."""
        return {
            name: variant
            for name, variant in self.gemm.variants(gemm).items()
            if variant.on_demand and variant.rows >= _FEWEST_ROWS
            if variant.cols * variant.multicast <= _PANEL_COLS
        }


def _combining_us(gemm: Problem) -> float:
    """If it had the whole card."""
    products = cost.grouped_rows(gemm) * gemm.n * gemm.dtype.itemsize
    return products / (_COMBINED_BYTES_PER_US * gemm.device.multiprocessors)


def _widens(variant: Variant) -> bool:
    """So much that it is bound by its instructions."""
    return MAINLOOPS[variant.mainloop].widening_cost > 0.5


def _busy_us(gemm: Problem, variant: Variant) -> float:
    """Of both kernels, if memory kept up."""
    slowdown = _WIDE_SLOWDOWN if variant.cols == _PANEL_COLS else _NARROW_SLOWDOWN
    if _widens(variant):
        slowdown = _WIDENING_SLOWDOWN
    return slowdown * estimate_us(gemm, variant, is_fed=True) + _combining_us(gemm)


def _memory_us(problem: LayerProblem, gemm: Problem) -> float:
    """What L2 has no room for goes to memory, and `x` then comes back for every panel."""
    rows, itemsize = cost.grouped_rows(gemm), gemm.dtype.itemsize
    x = rows * gemm.k * cost.bytes_per_value(gemm, gemm.x)
    panel, out = rows * _PANEL_COLS * itemsize, chunks.chunk_of(problem).tokens * gemm.n * itemsize
    missed = min(max((x + panel - _ALL_CACHED) / (_NONE_CACHED - _ALL_CACHED), 0), 1)
    moved = x + out + missed * (x + 2 * panel) * gemm.n / _PANEL_COLS
    return cost.weights_us(gemm) + moved / cost.dram_bytes_per_us(gemm.device)


def _both_us(problem: LayerProblem, gemm: Problem, variant: Variant) -> float:
    return _DOUBT * cost.overlapped(_busy_us(gemm, variant), _memory_us(problem, gemm)) + _TAIL_US


def _spared_percent(gemm: Problem, variant: Variant) -> int:
    margin = _WIDENING_MARGIN if _widens(variant) else _MARGIN
    share = margin * _combining_us(gemm) / _busy_us(gemm, variant)
    return min(1 + int(100 * share), _MOST_PERCENT)
