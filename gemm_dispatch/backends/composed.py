"""The expert layer on a backend's ragged GEMMs: sort, gather, GEMM, activate, GEMM, combine."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from gemm_dispatch.backends import layer
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import Array

if TYPE_CHECKING:
    from gemm_dispatch.backends.base import Backend, LayerKernel

PREFIX = "composed_"


def refusals(backend: Backend, problem: LayerProblem) -> list[str]:
    first, second = (backend.refusals(gemm) for gemm in layer.layer_gemms(problem))
    return [
        *(reason if reason in second else f"in w13's GEMM, {reason}" for reason in first),
        *(f"in w2's GEMM, {reason}" for reason in second if reason not in first),
    ]


def candidates(backend: Backend, problem: LayerProblem, every_pair: bool) -> dict[str, float]:
    gemms = layer.layer_gemms(problem)
    firsts, seconds = (layer.to_pair(backend.candidates(gemm), every_pair) for gemm in gemms)
    moved = problem.rows * (2 * problem.hidden + problem.projected + problem.intermediate)
    steps_us = layer.sort_and_combine_us(problem) + layer.streaming_us(problem, 2, moved)
    steps_us += sum(layer.quantizing_us(problem, gemm) for gemm in gemms)
    chunks = layer.chunk_count(problem)
    return {
        f"{PREFIX}{first}+{second}": steps_us + chunks * (first_us + second_us)
        for first, first_us in firsts
        for second, second_us in seconds
    }


def prepare(backend: Backend, problem: LayerProblem, candidate: str) -> LayerKernel:
    if problem.is_zero:
        return lambda *tensors: _write_zeros(tensors[-1])
    first_name, second_name = candidate.removeprefix(PREFIX).split("+")
    first_gemm, second_gemm = layer.layer_gemms(problem)
    steps = backend.layer_steps(layer.chunk_of(problem))
    project = None if first_gemm.is_empty else backend.prepare(first_gemm, first_name)
    projected_size, activated_size = ((first_gemm.rows, n) for n in (first_gemm.n, second_gemm.k))

    def first(
        hidden: Tensor, w13: Array, bias: Tensor | None, counts: Tensor, row_tokens: Tensor
    ) -> Array:
        activated = hidden.new_empty(size=activated_size)
        if project:
            projected = hidden.new_empty(size=projected_size)
            x = steps.quantize(steps.gather(hidden, row_tokens), first_gemm.x.format)
            project(x, w13, bias, counts, projected)
            steps.activate(projected, activated)
        return steps.quantize(activated, second_gemm.x.format)

    return layer.sorted_layer(problem, first, backend.prepare(second_gemm, second_name), steps)


def _write_zeros(out: Tensor) -> None:
    out.zero_()
