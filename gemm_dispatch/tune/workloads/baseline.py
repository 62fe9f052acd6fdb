"""Ragged GEMMs without this library: `torch._grouped_mm` where it can, else a loop."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from gemm_dispatch.problem import VECTOR_BYTES, Problem
from gemm_dispatch.torch_versions import HAS_GROUPED_MM, is_at_least

_GROUPED_MM_MAX_GROUPS = 1023
_IS_RECENT_TORCH = is_at_least("2.10")


def is_capturable(problem: Problem) -> bool:
    """Elsewhere `torch._grouped_mm` is a loop too, and reads its offsets on the host."""
    return not problem.counts or (_has_grouped_kernel(problem) and grouped_mm_takes(problem))


def _has_grouped_kernel(problem: Problem) -> bool:
    generations = (9, 10) if _IS_RECENT_TORCH else (9,) if HAS_GROUPED_MM else ()
    return problem.dtype == torch.bfloat16 and problem.device.capability[0] in generations


def grouped_mm_takes(problem: Problem) -> bool:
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


def loop(x: Tensor, w: Tensor, bias: Tensor | None, counts: Tensor) -> Tensor:
    """Rows past the counts' sum come out as anything, as they do from `torch._grouped_mm`."""
    sizes = counts.tolist()
    *groups, rest = x.split([*sizes, len(x) - sum(sizes)])
    parts = [
        functional.linear(rows, w[expert], None if bias is None else bias[expert])
        for expert, rows in enumerate(groups)
        if len(rows)
    ]
    return torch.cat([*parts, rest.new_empty(len(rest), w.shape[1])])
