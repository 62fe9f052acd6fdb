"""A decode step in two launches, whose GEMMs read the router's ids themselves."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection
from typing import Any

from gemm_dispatch.backends.contract import Kernel
from gemm_dispatch.backends.layer.chunks import layer_gemms
from gemm_dispatch.backends.layer.paired import PairedFamily
from gemm_dispatch.backends.native.launch import address, launcher, weights_addresses
from gemm_dispatch.backends.native.limits import needs_alignment, needs_dtype, needs_layout
from gemm_dispatch.backends.native.shapes import native_activation, native_choices, native_shape
from gemm_dispatch.layer_problem import LayerProblem, LayerTensors
from gemm_dispatch.problem import HALF_DTYPES, Operand, Problem

MAX_PAIRS = 64
"""Two tokens that share an expert read it twice, so with more pairs than this sorting pays."""
_NARROWEST_TILE = 8
_OPERANDS = "x w w_scales w_extra bias out topk_ids expert_map topk_weights"


class DirectFamily(PairedFamily):
    kind = "direct"
    weight_formats: Collection[str | None]

    @abstractmethod
    def plan_first(self, shape: Any, activation: Any, choices: Any, name: str) -> Any: ...

    @abstractmethod
    def plan_second(self, shape: Any, choices: Any, name: str) -> Any: ...

    def limits(self, problem: LayerProblem) -> list[str]:
        # Tiles are numbered in 32 bits.
        most_tiles = problem.rows * max(problem.projected, problem.hidden) // _NARROWEST_TILE
        if not problem.multiplies or problem.rows > MAX_PAIRS or most_tiles >= 2**30:
            return ["is only for a decode step"]
        if problem.x.format:
            return ["takes only plain tokens"]
        if problem.batch_invariant:
            return ["does not round as a large batch does"]
        return [
            *(
                f"takes no {name} weights"
                for name in problem.formats
                if name not in self.weight_formats
            ),
            *needs_dtype(layer_gemms(problem)[0], HALF_DTYPES),
            *needs_layout("hidden", problem.x),
            *needs_alignment("hidden", problem.x),
        ]

    def halves(self, problem: LayerProblem) -> tuple[Collection[str], Collection[str]]:
        return self.firsts, self.seconds

    def join(self, problem: LayerProblem, first: str, second: str) -> Kernel:
        (up_shape, down_shape), choices = _native_shapes(problem), native_choices(problem)
        up_plan = self.plan_first(up_shape, native_activation(problem.activation), choices, first)
        up = launcher(up_plan, problem.device, _OPERANDS)
        down = launcher(self.plan_second(down_shape, choices, second), problem.device, _OPERANDS)
        activated_size = problem.rows, problem.intermediate

        def run(call: LayerTensors) -> None:
            scratch = call.hidden.new_empty(size=activated_size)
            x, activated, out = call.hidden.data_ptr(), scratch.data_ptr(), call.out.data_ptr()
            ids = call.topk_ids.data_ptr(), address(call.expert_map)
            weights = call.topk_weights.data_ptr()
            before, after = (weights, 0) if problem.weighs_inputs else (0, weights)
            up(x, *weights_addresses(call.w13), address(call.w13_bias), activated, *ids, before)
            down(activated, *weights_addresses(call.w2), address(call.w2_bias), out, *ids, after)

        return run


def one_row_each(gemm: Problem) -> Problem:
    """Each pair streams its own weights, and so costs what a batch of one-row GEMMs does."""
    return gemm.but(groups=gemm.rows, rows=1, counts=None)


def _native_shapes(problem: LayerProblem) -> tuple[Any, Any]:
    """The two GEMMs' `GemmShape`s, whose x and out are plain and `[token, choice, column]`."""

    def by_choice(gemm: Problem, x: Operand, out: Operand) -> Any:
        per_token = gemm.but(rows=problem.top_k, x=x, out=out, counts=None)
        return native_shape(per_token, streams_weights=True)

    def shared_by_choices(tokens: Operand) -> Operand:
        return Operand(tokens.row, 0, tokens.col)

    first, second = layer_gemms(problem)
    activations = Operand(problem.top_k * problem.intermediate, problem.intermediate, 1)
    return (
        by_choice(first, shared_by_choices(problem.x), activations),
        by_choice(second, activations, shared_by_choices(problem.out)),
    )
