"""A pre-norm GEMM's operands, reference and baseline."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gemm_dispatch.backends.torch_ops.prenorm import round_to_tf32
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.ops.prenorm import prenorm_problem
from gemm_dispatch.prenorm_problem import PrenormProblem, parts_of_k
from gemm_dispatch.tune.workloads import reference
from gemm_dispatch.tune.workloads.arrays import RandomArrays
from gemm_dispatch.tune.workloads.base import Operands, Pieces, Workload, calls_to_flush, require

_TF32_EPS = 2**-10


@dataclass(frozen=True)
class PrenormOperands(Operands):
    """It unpacks to `a, b, d, s`."""

    x: Tensor
    w: Tensor
    out: Tensor
    """A row for each part of K, which holds its `d` and then its `s`."""

    def __iter__(self) -> Iterator[Tensor]:
        (m, _), n = self.x.shape, len(self.w)
        d, s = self.out[:, : m * n].unflatten(1, (m, n)), self.out[:, m * n :]
        yield from (self.x, self.w, d.squeeze(0), s.squeeze(0))

    def problem(self) -> PrenormProblem:
        a, b, d, s = self
        return prenorm_problem(a, b, d, s, len(self.out) if len(self.out) > 1 else None)

    def weight_bytes_read(self) -> int:
        return self.w.nbytes

    def exact(self, strict: bool) -> Pieces:
        (m, k), n, b = self.x.shape, len(self.w), round_to_tf32(self.w).double()
        slack = reference.summing_slack(k, torch.float32)
        step, other_rounding = max(reference.CHUNK_ELEMENTS // k, 1), 0 if strict else 8 * _TF32_EPS
        parts = enumerate(parts_of_k(k, len(self.out)))
        for (part, ks), first in itertools.product(parts, range(0, m, step)):
            a = self.x[first : first + step, ks].double()
            d, s, end = (a @ b[:, ks].T).flatten(), a.square().sum(1), first + len(a)
            yield (part, slice(first * n, end * n)), d, slack + other_rounding
            yield (part, slice(m * n + first, m * n + end)), s, slack * s

    def _in_torch(self, problem: PrenormProblem) -> Callable[[], Tensor]:
        return self._multiply

    def _multiply(self) -> Tensor:
        """With TF32 allowed. If K is in parts, the first gets all of it."""
        a, b, d, s = self
        wide, precision = a.float(), torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            torch.mm(wide, b.T, out=d if d.dim() == 2 else d[0])
        finally:
            torch.set_float32_matmul_precision(precision)
        torch.sum(wide.square_(), 1, out=s if s.dim() == 1 else s[0])
        return self.out


class PrenormWorkload(Workload):
    """Here `a` is what is streamed, so each call has its own. Each product has a variance of 1."""

    key: Key
    solves = PrenormProblem

    def _describe(self) -> None:
        key = self.key
        self._require_sizes(key.groups, key.n, key.k, narrowest=torch.bfloat16)
        extras = key.bias or key.host_counts or self.is_quantized
        require(key.dtype == "float32" and not extras, "the op takes no such arguments")
        self.groups, self.group_bytes = key.groups, 4 * key.n * key.k
        self.row_elements = key.groups * (key.k + 5 * key.n)
        self._a = RandomArrays(torch.bfloat16, key.alignment_of("x"), self.device, seed=0)
        self._b = RandomArrays(torch.float32, max(key.alignment_of("w"), 4), self.device, seed=1)

    def calls(
        self, rows: int, routing: str = "uniform", top_k: int = 1, seed: int = 0, at_least: int = 1
    ) -> list[PrenormOperands]:
        key = self.key
        out = torch.empty(key.groups, rows * (key.n + 1), device=self.device)
        return [
            PrenormOperands(
                self._a.normal((rows, key.k), key.x_layout),
                self._b.normal((key.n, key.k), key.w_layout, std=key.k**-0.5),
                out,
            )
            for _ in range(calls_to_flush(key.k * (2 * rows + 4 * key.n), self.device))
        ]
