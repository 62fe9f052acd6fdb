"""The expert layer on a backend's ragged GEMMs: sort, gather, GEMM, activate, GEMM, combine."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from gemm_dispatch.backends.contract import GemmFamily, Kernel
from gemm_dispatch.backends.layer import chunks
from gemm_dispatch.backends.layer.paired import Estimates
from gemm_dispatch.backends.layer.sorting import SortingFamily, rows_in_order
from gemm_dispatch.backends.native.extension import why_no_steps
from gemm_dispatch.backends.steps.compiled import CompiledSteps
from gemm_dispatch.backends.steps.in_torch import TorchSteps
from gemm_dispatch.backends.steps.protocol import Order, Steps
from gemm_dispatch.layer_problem import LayerProblem, LayerTensors
from gemm_dispatch.problem import Array


def fastest_steps(chunk: LayerProblem) -> Steps:
    return TorchSteps(chunk) if why_no_steps(chunk.device) else CompiledSteps(chunk)


class Composed(SortingFamily):
    kind = "composed"

    def __init__(
        self, gemm: GemmFamily[Any], steps: Callable[[LayerProblem], Steps] = fastest_steps
    ) -> None:
        super().__init__(gemm, gemm.names, gemm.names)
        self._steps = steps

    def limits(self, problem: LayerProblem) -> list[str]:
        return []

    def halves(self, problem: LayerProblem) -> tuple[Collection[str], Collection[str]]:
        first, second = chunks.layer_gemms(problem)
        return self.gemm.variants(first), self.gemm.variants(second)

    def halves_us(self, problem: LayerProblem) -> tuple[Estimates, Estimates, float]:
        first, second = chunks.layer_gemms(problem)
        activated = problem.rows * (problem.projected + problem.intermediate)
        steps_us = chunks.sort_and_combine_us(problem) + chunks.streaming_us(problem, 1, activated)
        steps_us += chunks.gathering_us(problem) + chunks.quantizing_us(problem, second)
        return self.gemm_us(problem, first), self.gemm_us(problem, second), steps_us

    def join(self, problem: LayerProblem, first: str, second: str) -> Kernel:
        if problem.is_zero:
            return _write_zeros
        up, down = chunks.layer_gemms(problem)
        project = None if up.is_empty else self.gemm.prepare(up, first)
        projected_size, activated_size = (up.rows, up.n), (up.rows, down.k)

        def first_half(call: LayerTensors, order: Order, steps: Steps) -> Array:
            activated = call.out.new_empty(size=activated_size)
            if project:
                projected = call.out.new_empty(size=projected_size)
                weights = order.row_weights if problem.weighs_inputs else None
                x = rows_in_order(steps, call.hidden, up.x.format, order.row_tokens, weights)
                project(x, call.w13, call.w13_bias, order.counts, projected)
                steps.activate(projected, activated)
            return steps.quantize(activated, down.x.format) if down.x.format else activated

        steps = self._steps(chunks.chunk_of(problem))
        return self.around(problem, steps, first_half, self.second_gemm(problem, second))


def _write_zeros(call: LayerTensors) -> None:
    call.out.zero_()
