"""Random operands for a pre-norm GEMM's table key."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.ops.prenorm import prenorm_problem
from gemm_dispatch.prenorm_problem import PrenormProblem
from gemm_dispatch.tune.arrays import RandomArrays
from gemm_dispatch.tune.workload import MAX_CALLS, bytes_per_lap


@dataclass(frozen=True)
class PrenormOperands:
    """One call. It unpacks to `a, b, d, s`."""

    x: Tensor
    w: Tensor
    out: Tensor
    """A row for each part of K, which holds its `d` and then its `s`."""

    def __iter__(self) -> Iterator[Tensor]:
        (m, _), n = self.x.shape, len(self.w)
        d, s = self.out[:, : m * n].unflatten(1, (m, n)), self.out[:, m * n :]
        yield from (self.x, self.w, d.squeeze(0), s.squeeze(0))

    @property
    def num_splits(self) -> int | None:
        return len(self.out) if len(self.out) > 1 else None

    def problem(self) -> PrenormProblem:
        a, b, d, s = self
        return prenorm_problem(a, b, d, s, self.num_splits)


class PrenormWorkload:
    """Here `a` is what is streamed, so each call has its own. Each product has a variance of 1."""

    def __init__(self, key: Key, device: torch.device, seed: int = 0) -> None:
        self.key, self.device = key, device
        self._a = RandomArrays(torch.bfloat16, key.alignment_of("x"), device, seed)
        self._b = RandomArrays(torch.float32, max(key.alignment_of("w"), 4), device, seed + 1)

    def calls(self, rows: int) -> list[PrenormOperands]:
        """Calls that together read several times the cache's size."""
        key = self.key
        copies = math.ceil(bytes_per_lap(self.device) / (key.k * (2 * rows + 4 * key.n)))
        out = torch.empty(key.groups, rows * (key.n + 1), device=self.device)
        return [
            PrenormOperands(
                self._a.normal((rows, key.k), key.x_layout),
                self._b.normal((key.n, key.k), key.w_layout, std=key.k**-0.5),
                out,
            )
            for _ in range(min(copies, MAX_CALLS))
        ]
