"""An expert layer on rows sorted by expert: its chunks, its scratch, and the steps' order."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.layer_steps import NativeSteps, Order
from gemm_dispatch.formats import activation_format, contiguous_rows
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import Array, Counts, Operand, Problem

if TYPE_CHECKING:
    from gemm_dispatch.backends.base import Kernel, LayerKernel

CHUNK_PAIRS = 2**17
"""Bounds the scratch. Enough rows that reading the weights again for each chunk costs little."""

_CPU_BYTES_PER_US = 2e4
_KERNELS_PER_GEMM = 2

FirstHalf = Callable[[Tensor, Array, Tensor | None, Tensor, Tensor], Array]
"""Takes `hidden, w13, w13_bias, counts, row_tokens`, and returns the `[rows, I]` activations."""


class Steps(Protocol):
    """All but the GEMMs, for one chunk. A pair is one of a token's choices."""

    def sort(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> Order:
        """Orders the pairs stably by expert, the invalid ones last."""

    def gather(self, hidden: Tensor, row_tokens: Tensor) -> Tensor: ...

    def activate(self, projected: Tensor, activated: Tensor) -> None: ...

    def quantize(self, rows: Tensor, format: str | None) -> Array:
        """`rows` themselves if there is no format."""

    def combine(self, rows: Tensor, weights: Tensor | None, pair_rows: Tensor, out: Tensor) -> None:
        """Sums each token's rows, times any weights, in fp32 and in the order of its choices."""


def chunk_count(problem: LayerProblem) -> int:
    most_tokens = max(CHUNK_PAIRS // max(problem.top_k, 1), 1)
    return max(-(-problem.tokens // most_tokens), 1)


def chunk_of(problem: LayerProblem) -> LayerProblem:
    """What each chunk asks for. They have one size, so the last may redo a few tokens."""
    return dataclasses.replace(problem, tokens=-(-problem.tokens // chunk_count(problem)))


def layer_gemms(problem: LayerProblem) -> tuple[Problem, Problem]:
    """One chunk's two ragged GEMMs, from and to contiguous scratch."""
    rows = chunk_of(problem).rows

    def gemm(n: int, k: int, w: Operand, bias: Operand | None) -> Problem:
        sizes = problem.experts, rows, n, k
        x = contiguous_rows(rows, k, problem.dtype, activation_format(w.format))
        operands = x, w, contiguous_rows(rows, n, problem.dtype), bias
        return Problem(
            problem.device, problem.dtype, *sizes, *operands, Counts(), problem.batch_invariant
        )

    second = gemm(problem.hidden, problem.intermediate, problem.w2, problem.w2_bias)
    return (
        gemm(problem.projected, problem.hidden, problem.w13, problem.w13_bias),
        dataclasses.replace(second, weighs_rows=problem.weighs_products),
    )


def to_pair(estimates: dict[str, float], every_pair: bool) -> list[tuple[str, float]]:
    """Those of one GEMM's kernels to pair with the other's: all, or the few that may win."""
    count = len(estimates) if every_pair else _KERNELS_PER_GEMM
    return heapq.nsmallest(count, estimates.items(), key=lambda item: item[1])


def streaming_us(problem: LayerProblem, launches: int, elements: int) -> float:
    """The time for steps that only move `elements`, with `launches` kernels for each chunk."""
    bytes_per_us = cost.dram_bytes_per_us(problem.device) or _CPU_BYTES_PER_US
    moving_us = elements * problem.dtype.itemsize / bytes_per_us
    return chunk_count(problem) * launches * cost.LAUNCH_US + moving_us


def quantizing_us(problem: LayerProblem, gemm: Problem) -> float:
    """The time for all the chunks to quantise the input of one of `layer_gemms`, if they must."""
    if not gemm.x.format:
        return 0
    elements = problem.rows * gemm.k
    return streaming_us(problem, 1, elements + elements // problem.dtype.itemsize)


def sort_and_combine_us(problem: LayerProblem) -> float:
    """For all the chunks."""
    launches = 2 if problem.rows <= NativeSteps.ONE_LAUNCH_PAIRS else 3
    return streaming_us(problem, launches, (problem.rows + problem.tokens) * problem.hidden)


def sorted_layer(
    problem: LayerProblem, first: FirstHalf, second: Kernel, steps: Steps | None = None
) -> LayerKernel:
    """Sorts, runs `first` and `second`, and combines, a chunk at a time."""
    chunk = chunk_of(problem)
    card = problem.device.handle.index if problem.device.is_cuda else None
    steps = steps or NativeSteps(chunk)
    sort, combine = steps.sort, steps.combine
    products_size = chunk.rows, chunk.hidden
    last = problem.tokens - chunk.tokens
    spans = [slice(at, at + chunk.tokens) for at in (*range(0, last, chunk.tokens), last)]

    def run_chunk(
        hidden: Tensor,
        w13: Array,
        w2: Array,
        weights: Tensor,
        ids: Tensor,
        w13_bias: Tensor | None,
        w2_bias: Tensor | None,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        counts, row_tokens, pair_rows, row_weights = sort(ids, weights, expert_map)
        activated = first(hidden, w13, w13_bias, counts, row_tokens)
        products = hidden.new_empty(size=products_size)
        second(activated, w2, w2_bias, counts, products, row_weights)
        combine(products, weights if row_weights is None else None, pair_rows, out)

    def run(*tensors: Any) -> None:
        if card is not None and torch._C._cuda_getDevice() != card:
            with torch.cuda.device(card):
                return run(*tensors)
        if not last:
            return run_chunk(*tensors)
        hidden, w13, w2, weights, ids, w13_bias, w2_bias, expert_map, out = tensors
        for at in spans:
            routing = weights[at], ids[at]
            run_chunk(hidden[at], w13, w2, *routing, w13_bias, w2_bias, expert_map, out[at])

    return run
