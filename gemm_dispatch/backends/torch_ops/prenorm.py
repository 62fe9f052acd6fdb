"""The pre-norm GEMM in torch's own ops, a bounded piece of `a` at a time."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gemm_dispatch.backends.contract import Family, Kernel
from gemm_dispatch.backends.torch_ops.gemm import roofline_us, without_autocast
from gemm_dispatch.prenorm_problem import PrenormProblem, parts_of_k

_WIDENED_ELEMENTS = 1 << 24
_DROPPED_BITS = 13


def round_to_tf32(values: Tensor) -> Tensor:
    """To the nearest, and ties away from zero."""
    bits = values.view(torch.int32) + (1 << _DROPPED_BITS - 1) & -1 << _DROPPED_BITS
    return bits.view(torch.float32).where(values.isfinite(), values)


class TorchPrenorm(Family[PrenormProblem]):
    kind, solves = "prenorm", PrenormProblem

    def refusals(self, problem: PrenormProblem) -> list[str]:
        return []

    def offers(self, problem: PrenormProblem, name: str) -> bool:
        return name == "widened"

    def estimates(self, problem: PrenormProblem) -> dict[str, float]:
        return {"widened": sum(roofline_us(replace(problem, groups=1)))}

    def prepare(self, problem: PrenormProblem, name: str) -> Kernel:
        return partial(_multiply, problem)


def _multiply(problem: PrenormProblem, a: Tensor, b: Tensor, d: Tensor, s: Tensor) -> None:
    with torch.no_grad(), without_autocast(problem.device):
        if d.dim() == 2:
            d, s = d[None], s[None]
        b, step = round_to_tf32(b), max(_WIDENED_ELEMENTS // max(problem.k, 1), 1)
        for first in range(0, problem.rows, step):
            rows = slice(first, first + step)
            for part, ks in enumerate(parts_of_k(problem.k, problem.groups)):
                wide = a[rows, ks].float()
                d[part, rows] = wide @ b[:, ks].T
                s[part, rows] = wide.square_().sum(1)
