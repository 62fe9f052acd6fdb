"""A decode step in two launches, whose GEMMs read the router's ids themselves."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from gemm_dispatch.backends import layer
from gemm_dispatch.backends.base import LayerKernel
from gemm_dispatch.backends.native import address, launcher, native_shape
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import Array, Operand, Problem, Scaled

PREFIX = "direct_"
MAX_PAIRS = 64
"""Two tokens that share an expert read it twice, so with more pairs than this sorting pays."""
_NARROWEST_TILE = 8


def suits(problem: LayerProblem) -> bool:
    """A batch-invariant layer must round as a large one does. Tiles are numbered in 32 bits."""
    most_tiles = problem.rows * max(problem.projected, problem.hidden) // _NARROWEST_TILE
    return problem.rows <= MAX_PAIRS and not problem.batch_invariant and most_tiles < 2**30


def native_shapes(problem: LayerProblem) -> tuple[Any, Any]:
    """The two GEMMs' `GemmShape`s, whose x and out are plain and `[token, choice, column]`."""

    def by_choice(gemm: Problem, x: Operand, out: Operand) -> Any:
        per_token = replace(gemm, rows=problem.top_k, x=x, out=out, counts=None)
        return native_shape(per_token, streams_weights=True)

    def shared_by_choices(tokens: Operand) -> Operand:
        return Operand(tokens.row, 0, tokens.col)

    first, second = layer.layer_gemms(problem)
    activations = Operand(problem.top_k * problem.intermediate, problem.intermediate, 1)
    return (
        by_choice(first, shared_by_choices(problem.x), activations),
        by_choice(second, activations, shared_by_choices(problem.out)),
    )


def chained(problem: LayerProblem, up_plan: Any, down_plan: Any) -> LayerKernel:
    """Runs a `Plan` for each of `native_shapes(problem)`, the second straight after the first."""
    card, activated_size = problem.device.handle.index, (problem.rows, problem.intermediate)
    up, down = launcher(up_plan, card), launcher(down_plan, card)

    def run(*tensors: Any) -> None:
        if torch._C._cuda_getDevice() != card:
            with torch.cuda.device(card):
                return run(*tensors)
        scratch = tensors[0].new_empty(size=activated_size)
        (w13, w13_scales), (w2, w2_scales) = _addresses(tensors[1]), _addresses(tensors[2])
        weights, ids, w13_bias, w2_bias, expert_map, out = map(address, tensors[3:])
        hidden, activated = tensors[0].data_ptr(), scratch.data_ptr()
        routing = 0, 0, ids, weights, expert_map
        up(hidden, w13, w13_bias, 0, activated, 0, w13_scales, 0, *routing)
        down(activated, w2, w2_bias, 0, out, 0, w2_scales, 0, *routing)

    return run


def _addresses(weights: Array) -> tuple[int, int]:
    if isinstance(weights, Scaled):
        return weights.values.data_ptr(), address(weights.scales)
    return weights.data_ptr(), 0
