"""The layers that sort their pairs by expert, whose second half is an ordinary ragged GEMM."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.backends.contract import Kernel
from gemm_dispatch.backends.layer.chunks import chunk_count, chunk_of, layer_gemms
from gemm_dispatch.backends.layer.paired import Estimates, PairedFamily
from gemm_dispatch.backends.steps.protocol import Order, Steps
from gemm_dispatch.layer_problem import LayerProblem, LayerTensors
from gemm_dispatch.problem import Array, Problem, Scaled

FirstHalf = Callable[[LayerTensors, Order, Steps], Array]
"""Returns a chunk's activations, a row of I for each pair, as the second GEMM takes them."""


class Combine(NamedTuple):
    """From the second GEMM's products to the chunk's `out`."""

    run: Callable[..., None]
    zeros: int = 0
    """How many int32 both are given last. Filled after the sort, they would part the GEMMs."""


def rows_in_order(
    steps: Steps, hidden: Array, format: str | None, row_tokens: Tensor, weights: Tensor | None
) -> Array:
    """Each row's token in `format`, times any weight."""
    if isinstance(hidden, Scaled):
        rows = hidden.rows(row_tokens)
    elif format:
        rows = steps.quantize(hidden, format, row_tokens)
    else:
        return steps.gather(hidden, row_tokens, weights)
    if weights is not None and rows.scales is not None:
        rows.scales.mul_(weights[:, None])  # the values stay those that a fused layer multiplies
    return rows


class SortingFamily(PairedFamily):
    def revision(self, formats: Collection[str | None]) -> int:
        return super().revision(formats) + self.gemm.revision(formats) - 1

    def gemm_us(self, problem: LayerProblem, gemm: Problem) -> Estimates:
        """For all the chunks."""
        chunks = chunk_count(problem)
        return {name: chunks * us for name, us in self.gemm.estimates(gemm).items()}

    def second_gemm(self, problem: LayerProblem, name: str) -> Kernel:
        return self.gemm.prepare(layer_gemms(problem)[1], name)

    def combine(self, problem: LayerProblem, steps: Steps) -> Combine:
        return Combine(steps.combine)

    def around(
        self, problem: LayerProblem, steps: Steps, first: FirstHalf, multiply: Kernel
    ) -> Kernel:
        """Sorts, and runs both halves, a chunk at a time."""
        chunk, sort = chunk_of(problem), steps.sort
        combine, words = self.combine(problem, steps)
        products_size, weighs_products = (chunk.rows, chunk.hidden), problem.weighs_products

        def run_chunk(call: LayerTensors) -> None:
            zeros = (call.out.new_zeros(words, dtype=torch.int32),) if words else ()
            order = sort(call.topk_ids, call.topk_weights, call.expert_map, call.w13)
            activated, products = first(call, order, steps), call.out.new_empty(size=products_size)
            row_weights = order.row_weights if weighs_products else None
            multiply(activated, call.w2, call.w2_bias, order.counts, products, row_weights, *zeros)
            weights = call.topk_weights if order.row_weights is None else None
            combine(products, weights, order.pair_rows, call.out, *zeros)

        def run_chunks(call: LayerTensors) -> None:
            last = problem.tokens - chunk.tokens
            tail = call.of_tokens(slice(last, None))
            if isinstance(tail.hidden, Tensor) and tail.hidden.data_ptr() == tail.out.data_ptr():
                # It redoes a few tokens, which by then are overwritten.
                copy = tail.hidden.new_empty_strided(tail.hidden.shape, tail.hidden.stride())
                tail = tail._replace(hidden=copy.copy_(tail.hidden))
            for start in range(0, last, chunk.tokens):
                run_chunk(call.of_tokens(slice(start, start + chunk.tokens)))
            run_chunk(tail)

        return run_chunk if chunk is problem else run_chunks
