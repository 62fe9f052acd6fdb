"""Random operands for a table key, with weights that come from memory rather than cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gemm_dispatch.dispatch.table_key import SCHEMES, AnyKey, Key, unquantized
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.dense import batched_gemm_problem
from gemm_dispatch.ops.grouped import group_gemm_problem
from gemm_dispatch.ops.integer import int_matmul_problem, int_scaled_matmul_problem
from gemm_dispatch.ops.linear import linear_problem
from gemm_dispatch.problem import Array, Problem
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.arrays import RandomArrays, for_kernels
from gemm_dispatch.tune.routing import lopsided_counts, sample_counts
from gemm_dispatch.tune.timer import cache_bytes

MAX_CALLS = 64
CACHES_PER_LAP = 4
"""A workload's calls together read this many times the cache's size in weights."""


@dataclass(frozen=True)
class Operands:
    """One call. It unpacks to its tensors, in the order and the form that kernels take them.

    `w` is `[E, N, K]`. `x` and `out` are `[T, .]` when there are `counts`, else `[E, M, .]`.
    A plain int8 `w` is `int_matmul`'s, or `int_scaled_matmul`'s if `x` has scales.
    """

    x: AnyTensor
    w: AnyTensor
    bias: Tensor | None
    counts: Tensor | None
    out: Tensor

    def __iter__(self) -> Iterator[Array | None]:
        yield from (for_kernels(self.x), for_kernels(self.w), self.bias, self.counts, self.out)

    def problem(self) -> Problem:
        x, w, bias = self.x, self.w, self.bias
        if self.counts is not None:
            return group_gemm_problem(x, w, self.counts, bias=bias, out=self.out)
        if isinstance(w, QuantizedTensor):
            return linear_problem(x[0], w[0], None if bias is None else bias[0])
        if isinstance(x, QuantizedTensor):
            return int_scaled_matmul_problem(x.values[0], w[0].T, x.scales[0].to(x.dtype))
        if w.dtype == torch.int8:
            return int_matmul_problem(x[0], w[0].T)
        return batched_gemm_problem(x, w.mT, bias=bias, out=self.out)


def group_bytes(key: AnyKey) -> float:
    """The size of one expert's weights, less their scales."""

    def itemsize(scheme: str) -> float:
        return SCHEMES[scheme][0].bits / 8 if scheme else getattr(torch, key.dtype).itemsize

    if isinstance(key, Key):
        return key.n * key.k * itemsize(key.w_scheme)
    w13 = itemsize(key.w13_scheme) * (1 if key.gating == "none" else 2)
    return key.hidden * key.intermediate * (w13 + itemsize(key.w2_scheme))


class Supply:
    """Random arrays for a key, and how many it takes for weights to come from memory."""

    def __init__(self, key: AnyKey, device: torch.device, seed: int, caches: int) -> None:
        self.device = device
        self._random = RandomArrays(getattr(torch, key.dtype), key.alignment, device, seed)
        self._group_bytes = group_bytes(key)
        self._bytes_per_lap = caches * cache_bytes(device)

    def _copies(self, groups: int, *, routed: bool) -> int:
        # Two calls may pick the same expert of the same copy; a larger pool makes that rare.
        pool_bytes = self._bytes_per_lap + (3 * bytes_per_lap(self.device) if routed else 0)
        return min(math.ceil(pool_bytes / (groups * self._group_bytes)), MAX_CALLS)

    def _calls_to_flush(self, groups_read: int) -> int:
        bytes_read = max(groups_read, 1) * self._group_bytes
        return min(math.ceil(self._bytes_per_lap / bytes_read), MAX_CALLS)


class Workload(Supply):
    """One key's weights, kept for every number of rows. Each product has a variance of 1."""

    def __init__(
        self, key: Key, device: torch.device, seed: int = 0, caches: int = CACHES_PER_LAP
    ) -> None:
        super().__init__(key, device, seed, caches)
        self.key = key
        self._random_x, random_w = (
            self._random.aligned_to(key.alignment_of(operand)) for operand in "xw"
        )
        self.weights = [
            random_w.weights((key.groups, key.n, key.k), key.w_layout, key.w_scheme)
            for _ in range(self._copies(key.groups, routed=key.is_ragged))
        ]
        self.bias = self._random.normal((key.groups, key.n), "row") if key.bias else None
        self._activations: dict[int, tuple[AnyTensor, Tensor]] = {}

    @functools.cached_property
    def unquantized(self) -> Workload:
        """A second workload, of the same shapes in plain tensors."""
        return Workload(unquantized(self.key), self.device)

    def calls(
        self, rows: int, routing: str = "uniform", top_k: int = 1, seed: int = 0
    ) -> list[Operands]:
        """Calls with different routing that together read several times the cache's size.

        `rows` is in all when ragged, and per group otherwise. The calls share `x` and `out`.
        """
        key = self.key
        if not key.is_ragged:
            x, out = self._activations_of(rows)
            return [Operands(x, w, self.bias, None, out) for w in self.weights]
        counts = sample_counts(
            routing,
            rows,
            key.groups,
            top_k,
            # Enough for the worst case, in which every token picks the same experts.
            samples=self._calls_to_flush(top_k if rows < key.groups else key.groups // 2),
            seed=seed,
            device=self.device,
        )
        return self.calls_with(counts[: self._calls_to_flush(_groups_read(counts))])

    def lopsided_calls(self, rows: int) -> list[Operands]:
        return self.calls_with(lopsided_counts(rows, self.key.groups))

    def calls_with(self, counts: Tensor) -> list[Operands]:
        """Calls that take the rows of `counts[samples, E]` in turn; all must have one sum."""
        x, out = self._activations_of(int(counts[0].sum()))
        on_host = self.key.host_counts or self.device.type == "cpu"
        counts = counts.cpu().long() if on_host else counts.to(self.device)
        calls = self._calls_to_flush(_groups_read(counts))
        return [
            Operands(
                x, self.weights[i % len(self.weights)], self.bias, counts[i % len(counts)], out
            )
            for i in range(max(calls, len(counts)))
        ]

    def _activations_of(self, rows: int) -> tuple[AnyTensor, Tensor]:
        if rows not in self._activations:
            self._activations.clear()
            key = self.key
            lead = (rows,) if key.is_ragged else (key.groups, rows)
            x = self._random_x.activations((*lead, key.k), key.x_layout, key.x_scheme)
            if key.w_scheme and not key.is_ragged:  # these ops allocate their own results
                out = torch.empty(*lead, key.n, dtype=getattr(torch, key.dtype), device=self.device)
            else:
                out = self._random.normal((*lead, key.n), key.out_layout)
            self._activations[rows] = x, out
        return self._activations[rows]


def _groups_read(counts: Tensor) -> int:
    return int(counts.count_nonzero()) // len(counts)


def bytes_per_lap(device: torch.device) -> int:
    return CACHES_PER_LAP * cache_bytes(device)
