"""The `sorted` layer: sort; first GEMM with the gather and the activation; second GEMM; combine."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, Generic

from torch import Tensor

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import Kernel, V
from gemm_dispatch.backends.layer import chunks
from gemm_dispatch.backends.layer.paired import Estimates
from gemm_dispatch.backends.layer.sorting import FirstHalf, SortingFamily, rows_in_order
from gemm_dispatch.backends.native.group_scales import has_fp32_scales, narrowed, with_narrow_scales
from gemm_dispatch.backends.native.launch import address, addresses, launcher, weights_addresses
from gemm_dispatch.backends.native.shapes import native_activation, native_shape
from gemm_dispatch.backends.steps.compiled import CompiledSteps
from gemm_dispatch.backends.steps.protocol import Order, Steps
from gemm_dispatch.backends.steps.quantize import empty_rows, quantize_rows
from gemm_dispatch.formats import activation_format, contiguous_rows
from gemm_dispatch.layer_problem import LayerProblem, LayerTensors
from gemm_dispatch.problem import Array, Problem, Scaled

CANNOT_FUSE = "cannot activate in the first GEMM at these sizes and layouts"
_FIRST_OPERANDS = "x x_scales w w_scales w_extra out out_scales bias counts row_tokens row_weights"


class SortedFamily(SortingFamily, Generic[V]):
    """Its first GEMM comes in variants of type `V`."""

    kind = "sorted"

    @abstractmethod
    def first_variants(self, problem: LayerProblem) -> Mapping[str, V]:
        """By name, those that take `problem`."""

    @abstractmethod
    def first_us(self, gemm: Problem, variant: V) -> float: ...

    @abstractmethod
    def plan_first(self, shape: Any, activation: Any, variant: V) -> Any:
        """The extension's `Plan`."""

    def is_copied(self, variant: V) -> bool:
        """Whether another kernel gathers its rows beforehand."""
        return False

    def quantizes(self, problem: LayerProblem, variant: V) -> bool:
        """Whether its epilogue writes the format of `x`."""
        return False

    def halves(self, problem: LayerProblem) -> tuple[Collection[str], Collection[str]]:
        return self.first_variants(problem), self.gemm.variants(chunks.layer_gemms(problem)[1])

    def halves_us(self, problem: LayerProblem) -> tuple[Estimates, Estimates, float]:
        (first, second), count = _gemms(problem), chunks.chunk_count(problem)
        quantizing_us = chunks.quantizing_us(problem, second)
        tokens_us = chunks.quantizing_us(problem, first) / problem.top_k
        firsts = {
            name: count * self.first_us(first, variant)
            + (chunks.gathering_us(problem) if self.is_copied(variant) else tokens_us)
            + (0 if self.quantizes(problem, variant) else quantizing_us)
            for name, variant in self.first_variants(problem).items()
        }
        return firsts, self.gemm_us(problem, second), chunks.sort_and_combine_us(problem)

    def join(self, problem: LayerProblem, first: str, second: str) -> Kernel:
        variant, chunk = self.first_variants(problem)[first], chunks.chunk_of(problem)
        steps = CompiledSteps(
            chunk,
            gathers=self.is_copied(variant),
            activates=False,
            counts_valid=bool(activation_format(problem.w2.format))
            and not self.quantizes(problem, variant),
        )
        # The counts bound what the GEMMs write, but a load may run on as far as its plan's rows.
        planned = chunk if self.is_copied(variant) else chunks.rounded_up(chunk)
        return self.around(problem, steps, *plan_gemms(self, planned, first, second))

    def activating_gemm(self, problem: LayerProblem, name: str) -> FirstHalf:
        variant = self.first_variants(problem)[name]
        (first, second), is_copied = chunks.layer_gemms(problem), self.is_copied(variant)
        x_format, out_format, size = first.x.format, second.x.format, (second.rows, second.k)
        to_quantize = None if problem.x.format else x_format
        shape, activation = _first_shape(problem, is_copied), native_activation(problem.activation)
        plan = self.plan_first(shape, activation, variant)
        launch = launcher(plan, problem.device, _FIRST_OPERANDS)
        written_format = x_format if self.quantizes(problem, variant) else None
        narrows = has_fp32_scales(first)

        def run(call: LayerTensors, order: Order, steps: Steps) -> Array:
            if is_copied:
                rows = rows_in_order(steps, call.hidden, x_format, order.row_tokens, None)
            elif to_quantize:
                rows = quantize_rows(call.hidden, to_quantize, beside_sort=True)
            else:
                rows = call.hidden
            w13 = narrowed(first, call.w13) if narrows else call.w13
            activated = (
                Scaled(*empty_rows(call.out, written_format, size))
                if written_format
                else call.out.new_empty(size=size)
            )
            arrays = *addresses(rows), *weights_addresses(w13), *addresses(activated)
            row_tokens = 0 if is_copied else order.row_tokens.data_ptr()
            row_weights = address(order.row_weights) if problem.weighs_inputs else 0
            counts = order.counts.data_ptr()
            launch(*arrays, address(call.w13_bias), counts, row_tokens, row_weights)
            if out_format and isinstance(activated, Tensor):
                return quantize_rows(activated, out_format, order.valid)
            return activated

        return run


@functools.lru_cache(maxsize=1024)
def plan_gemms(
    family: SortedFamily[Any], chunk: LayerProblem, first: str, second: str
) -> tuple[FirstHalf, Kernel]:
    """They are half the work of planning a layer, so nearby sizes share them."""
    return family.activating_gemm(chunk, first), family.second_gemm(chunk, second)


def _gemms(problem: LayerProblem) -> tuple[Problem, Problem]:
    """No kernel activates after the first, so nothing needs the rows of invalid pairs."""
    first, second = chunks.layer_gemms(problem)
    assert first.counts
    return first.but(counts=first.counts._replace(zeroes_tail=False)), second


def _first_shape(problem: LayerProblem, is_copied: bool) -> Any:
    """Unless they are copied, its `x` is the tokens themselves. Its `out` is the activations."""
    (first, second), x = _gemms(problem), problem.x
    if is_copied:
        x = first.x
    elif x.format != first.x.format:
        tokens = chunks.chunk_of(problem).tokens
        x = contiguous_rows(tokens, problem.hidden, problem.dtype, first.x.format)
    out = contiguous_rows(second.rows, second.k, problem.dtype)
    in_memory = first.but(k=first.k // problem.top_k, n=second.k)  # choices share a row of x
    gemm = with_narrow_scales(first).but(x=x, out=out)
    return native_shape(gemm, streams_weights=cost.streams_weights(in_memory))
