"""What a problem costs without this library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from gemm_dispatch.backends.layer import layer_gemms
from gemm_dispatch.layer_problem import AnyProblem, LayerProblem
from gemm_dispatch.prenorm_problem import PrenormProblem
from gemm_dispatch.problem import VECTOR_BYTES, Problem
from gemm_dispatch.torch_versions import HAS_CPU_HALF_MATMUL, HAS_GROUPED_MM, is_at_least
from gemm_dispatch.tune.arrays import plain
from gemm_dispatch.tune.layer_workload import LayerOperands
from gemm_dispatch.tune.plain_layer import activate, sort_choices
from gemm_dispatch.tune.prenorm_workload import PrenormOperands
from gemm_dispatch.tune.workload import Operands
from gemm_dispatch.tune.workloads import AnyOperands

_GROUPED_MM_MAX_GROUPS = 1023
_IS_RECENT_TORCH = is_at_least("2.10")


def torch_calls(problem: AnyProblem, calls: Sequence[AnyOperands]) -> list[Callable[[], Tensor]]:
    """`torch._grouped_mm`, `mm` or `bmm` where they take the problem, else a loop over experts.

    A layer is sort, gather, GEMM, activate, GEMM and weighted sum on those.
    """
    if problem.dtype == torch.float16 and not (problem.device.is_cuda or HAS_CPU_HALF_MATMUL):
        return [functools.partial(_in_float32, problem, call) for call in calls]
    if isinstance(problem, PrenormProblem):
        prenorms = cast("Sequence[PrenormOperands]", calls)
        return [functools.partial(_prenorm, call) for call in prenorms]
    if isinstance(problem, Problem):
        return [_gemm_call(problem, call) for call in cast("Sequence[Operands]", calls)]
    is_grouped = all(map(_grouped_mm_takes, _unbiased_gemms(problem)))
    layers = cast("Sequence[LayerOperands]", calls)
    return [functools.partial(_layer, call, is_grouped) for call in layers]


def torch_is_capturable(problem: AnyProblem) -> bool:
    """Elsewhere `torch._grouped_mm` is a loop too, and reads its offsets on the host."""
    if isinstance(problem, LayerProblem):
        return all(map(torch_is_capturable, _unbiased_gemms(problem)))
    return not problem.counts or (_has_grouped_kernel(problem) and _grouped_mm_takes(problem))


def _in_float32(problem: AnyProblem, call: AnyOperands) -> Tensor:
    tensors = {name: value for name, value in vars(call).items() if isinstance(value, Tensor)}
    widened: dict[str, Any] = {n: t.float() for n, t in tensors.items() if t.dtype == torch.float16}
    wide = replace(call, **widened)
    return torch_calls(replace(problem, dtype=torch.float32), [wide])[0]().half()


def _has_grouped_kernel(problem: Problem) -> bool:
    generations = (9, 10) if _IS_RECENT_TORCH else (9,) if HAS_GROUPED_MM else ()
    return problem.dtype == torch.bfloat16 and problem.device.capability[0] in generations


def _gemm_call(problem: Problem, operands: Operands) -> Callable[[], Tensor]:
    x, w, bias, counts = plain(operands.x), plain(operands.w), operands.bias, operands.counts
    if counts is None:
        if problem.groups == 1:
            row = None if bias is None else bias[0]
            return functools.partial(functional.linear, x[0], w[0], row)
        if bias is None:
            return functools.partial(torch.bmm, x, w.mT)
        return functools.partial(torch.baddbmm, bias[:, None], x, w.mT)
    if _grouped_mm_takes(problem):
        offsets = counts.cumsum(0, dtype=torch.int32).to(x.device)
        return functools.partial(torch._grouped_mm, x, w.mT, offsets)
    return functools.partial(_loop, x, w, bias, counts)


def _grouped_mm_takes(problem: Problem) -> bool:
    vector = VECTOR_BYTES // problem.dtype.itemsize
    return (
        (_IS_RECENT_TORCH or _has_grouped_kernel(problem))
        and (not problem.device.is_cuda or problem.device.capability >= (8, 0))
        and problem.dtype != torch.float64
        and problem.bias is None
        and problem.groups <= _GROUPED_MM_MAX_GROUPS
        and problem.x.layout == "row"
        and problem.w.layout != "strided"
        and problem.alignment == VECTOR_BYTES
        and problem.n % vector == problem.k % vector == 0
    )


def _loop(x: Tensor, w: Tensor, bias: Tensor | None, counts: Tensor) -> Tensor:
    """Rows past the counts' sum come out as anything, as they do from `torch._grouped_mm`."""
    sizes = counts.tolist()
    *groups, rest = x.split([*sizes, len(x) - sum(sizes)])
    parts = [
        functional.linear(rows, w[expert], None if bias is None else bias[expert])
        for expert, rows in enumerate(groups)
        if len(rows)
    ]
    return torch.cat([*parts, rest.new_empty(len(rest), w.shape[1])])


def _prenorm(call: PrenormOperands) -> Tensor:
    """With TF32 allowed. If K is in parts, the first gets all of it."""
    a, b, d, s = call
    wide, precision = a.float(), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        torch.mm(wide, b.T, out=d if d.dim() == 2 else d[0])
    finally:
        torch.set_float32_matmul_precision(precision)
    torch.sum(wide.square_(), 1, out=s if s.dim() == 1 else s[0])
    return call.out


def _unbiased_gemms(problem: LayerProblem) -> list[Problem]:
    return [replace(gemm, bias=None) for gemm in layer_gemms(problem)]


def _layer(call: LayerOperands, is_grouped: bool) -> Tensor:
    experts, (tokens, top_k) = len(call.w2), call.topk_ids.shape
    row_experts, order, ends = sort_choices(call.local_ids(), experts)
    counts = None if is_grouped else ends.diff(prepend=ends.new_zeros(1)).cpu()

    def gemm(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if counts is not None:
            return _loop(x, w, bias, counts)
        product = torch._grouped_mm(x, w.mT, ends)
        return product if bias is None else product.add_(bias[row_experts.clamp(max=experts - 1)])

    rows = gemm(call.x[order // top_k], plain(call.w13), call.w13_bias)
    rows = gemm(activate(rows, call.activation.gating), plain(call.w2), call.w2_bias)
    if call.expert_map is not None:
        rows.masked_fill_((row_experts == experts)[:, None], 0)
    terms = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
    return terms.mul_(call.topk_weights[..., None]).sum(1)
