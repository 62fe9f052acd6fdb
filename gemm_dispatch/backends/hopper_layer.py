"""The expert layer on the Hopper kernel, with the activation inside the first GEMM.

`sorted_` kernels gather their tokens in that GEMM's loader. `direct_` kernels, for decode, read the
router's ids in both GEMMs and sum in the second: two launches in all.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.backends import cost, layer
from gemm_dispatch.backends.base import Backend, LayerKernel
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.hopper_model import Variant, estimate_us, in_turn_and_on_demand
from gemm_dispatch.backends.layer_steps import native_choices
from gemm_dispatch.backends.native import address, gemm_addresses, launcher, native_shape
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import VECTOR_BYTES, Array, Operand, Problem

_GATHERING = {
    variant.name: variant
    for variant in in_turn_and_on_demand((32, 32), (64, 128), (192, 128), (176, 256))
}
_DIRECT_COLS = {"8x32": 32, "8x64": 64}
_MAX_DIRECT_PAIRS = 64
_ONE_ROW_TILE_US = 0.05


def candidates(backend: Backend, problem: LayerProblem) -> dict[str, float]:
    if not _can_fuse(problem):
        return {}
    first, second = layer.layer_gemms(problem)
    gathering = {name: estimate_us(first, variant) for name, variant in _GATHERING.items()}
    steps_us, chunks = layer.sort_and_combine_us(problem), layer.chunk_count(problem)
    estimates = {
        f"sorted_{up}+{down}": steps_us + chunks * (up_us + down_us)
        for up, up_us in layer.likeliest(gathering)
        for down, down_us in layer.likeliest(backend.candidates(second))
    }
    if problem.rows <= _MAX_DIRECT_PAIRS:
        for up, down in itertools.product(_DIRECT_COLS, repeat=2):
            estimates[f"direct_{up}+{down}"] = _direct_us(problem, up, down)
    return estimates


def every_kernel(backend: Backend, problem: LayerProblem) -> list[str]:
    """Each first GEMM once, and each direct second one."""
    if not _can_fuse(problem):
        return []
    (down, _), *_ = layer.likeliest(backend.candidates(layer.layer_gemms(problem)[1]))
    names = [f"sorted_{up}+{down}" for up in _GATHERING]
    if problem.rows <= _MAX_DIRECT_PAIRS:
        names += [f"direct_{tile}+{tile}" for tile in _DIRECT_COLS]
    return names


def prepare(backend: Backend, problem: LayerProblem, candidate: str) -> LayerKernel:
    kind, _, gemms = candidate.partition("_")
    up, down = gemms.split("+")
    with torch.cuda.device(problem.device.handle):
        if kind == "direct":
            return _direct_layer(problem, _DIRECT_COLS[up], _DIRECT_COLS[down])
        second = backend.prepare(layer.layer_gemms(problem)[1], down)
        return layer.sorted_layer(problem, _gathering_gemm(problem, _GATHERING[up]), second)


def _can_fuse(problem: LayerProblem) -> bool:
    """What the composed layer's GEMMs do not already require."""
    x = problem.x
    return (
        x.layout == "row"
        and x.alignment == VECTOR_BYTES
        and problem.tokens * x.row < 2**35  # the gather counts 16-byte vectors in 32 bits
        and problem.intermediate % 8 == 0
        and (problem.w13.layout == "row" or problem.activation.gating == "interleaved")
    )


def _direct_us(problem: LayerProblem, up: str, down: str) -> float:
    first, second = layer.layer_gemms(problem)
    # Each pair streams its own weights, like a batch of one-row GEMMs.
    first = replace(first, groups=problem.rows, rows=1, counts=None)
    # A block walks all of a token's choices, as if their weights lay end to end along K.
    second = replace(second, groups=problem.tokens, rows=1, k=problem.top_k * second.k, counts=None)
    blocks = problem.tokens * math.ceil(problem.hidden / _DIRECT_COLS[down])
    waves = math.ceil(blocks / problem.device.multiprocessors)
    return (
        estimate_us(first, Variant(8, _DIRECT_COLS[up]))
        + estimate_us(second, Variant(8, _DIRECT_COLS[down]))
        + waves * problem.top_k * _ONE_ROW_TILE_US
        + (waves - 1) * cost.LAUNCH_US / 2
    )


def _activation(problem: LayerProblem) -> Any:
    return getattr(kernels().Activation, problem.activation.name)


def _gathering_gemm(problem: LayerProblem, variant: Variant) -> layer.FirstHalf:
    first, second = layer.layer_gemms(problem)
    shape = native_shape(replace(first, x=problem.x, out=second.x))
    plan = kernels().plan_hopper_gathered(
        shape, _activation(problem), variant.rows, variant.cols, variant.on_demand
    )
    launch, activated_size = launcher(plan, problem.device.handle.index), (second.rows, second.k)

    def run(
        hidden: Tensor, w13: Array, bias: Tensor | None, counts: Tensor, row_tokens: Tensor
    ) -> Tensor:
        activated = hidden.new_empty(size=activated_size)
        launch(*gemm_addresses(hidden, w13, bias, counts, activated), row_tokens.data_ptr())
        return activated

    return run


def _direct_layer(problem: LayerProblem, up_cols: int, down_cols: int) -> LayerKernel:
    def by_choice(gemm: Problem, x: Operand, out: Operand) -> Any:
        return native_shape(replace(gemm, rows=problem.top_k, x=x, out=out, counts=None))

    def shared_by_choices(tokens: Operand) -> Operand:
        return Operand(tokens.row, 0, tokens.col)

    first, second = layer.layer_gemms(problem)
    activations = Operand(problem.top_k * problem.intermediate, problem.intermediate, 1)
    first_shape = by_choice(first, shared_by_choices(problem.x), activations)
    second_shape = by_choice(second, activations, shared_by_choices(problem.out))
    choices = native_choices(problem)
    card, activated_size = problem.device.handle.index, (problem.rows, problem.intermediate)
    up_plan = kernels().plan_hopper_pairs(first_shape, _activation(problem), choices, up_cols)
    down_plan = kernels().plan_hopper_weighted_sum(second_shape, choices, down_cols)
    up, down = launcher(up_plan, card), launcher(down_plan, card)

    def run(*tensors: Any) -> None:
        if torch._C._cuda_getDevice() != card:
            with torch.cuda.device(card):
                return run(*tensors)
        scratch = tensors[0].new_empty(size=activated_size)
        hidden, w13, w2, weights, ids, w13_bias, w2_bias, expert_map, out = map(address, tensors)
        routing = 0, 0, 0, 0, ids, weights, expert_map
        up(hidden, w13, w13_bias, 0, scratch.data_ptr(), *routing)
        down(scratch.data_ptr(), w2, w2_bias, 0, out, *routing)

    return run
