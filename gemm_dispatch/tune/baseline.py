"""What a problem costs without this library."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.torch_version import TorchVersion

from gemm_dispatch.problem import VECTOR_BYTES, Problem
from gemm_dispatch.tune.timer import Call
from gemm_dispatch.tune.workload import Operands

_GROUPED_MM_MAX_GROUPS = 1023
_IS_RECENT_TORCH = TorchVersion(torch.__version__) >= "2.10"


def torch_calls(problem: Problem, calls: Sequence[Operands]) -> list[Call]:
    """`torch._grouped_mm`, `mm` or `bmm` where they take the problem, else a loop over experts."""
    return [_torch_call(problem, operands) for operands in calls]


def torch_is_capturable(problem: Problem) -> bool:
    """Elsewhere `torch._grouped_mm` is a loop too, and reads its offsets on the host."""
    return not problem.counts or (_has_grouped_kernel(problem) and _grouped_mm_takes(problem))


def _has_grouped_kernel(problem: Problem) -> bool:
    generations = (9, 10) if _IS_RECENT_TORCH else (9,)
    return problem.dtype == torch.bfloat16 and problem.device.capability[0] in generations


def _torch_call(problem: Problem, operands: Operands) -> Call:
    x, w, bias, counts, _ = operands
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
    parts = [
        functional.linear(rows, w[expert], None if bias is None else bias[expert])
        for expert, rows in enumerate(x.split(counts.tolist()))
        if len(rows)
    ]
    return torch.cat(parts)
