"""Host time of a call at a size that the process has not met, as most prefill steps are."""

from __future__ import annotations

import functools
import random
import statistics
import time
from typing import Any

import torch
from torch import Tensor

import gemm_dispatch
from benchmarks.cases import Case
from benchmarks.records import MEAN, OURS, WARM, Record
from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.dispatch.table_key import schemes
from gemm_dispatch.ops.checks import AnyTensor

SIZES = 1000
_LAP = 50
"""Short, so that both passes meet the same speed of the host."""


def measure(case: Case, device: torch.device) -> list[Record]:
    """Goes twice through many sizes below the case's, in one random order, on an idle card."""
    op, arguments = getattr(gemm_dispatch, case.projection), _Arguments(case, device)

    def host_us(given: tuple[Any, ...]) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        op(*given)
        return 1e6 * (time.perf_counter() - start)

    sizes = random.Random(0).sample(range(1, case.tokens), min(SIZES, case.tokens - 1))
    for tokens in (case.tokens, *sizes):  # loads the kernels, and fills torch's allocator
        op(*arguments.at(tokens))
    forget_plans()
    op(*arguments.at(case.tokens))
    first: list[float] = []
    warm: list[float] = []
    for start in range(0, len(sizes), _LAP):
        calls = list(map(arguments.at, sizes[start : start + _LAP]))
        first += map(host_us, calls)
        warm += map(host_us, calls)
    choice = gemm_dispatch.explain(op, *arguments.at(case.tokens))
    return [
        Record(case, OURS, choice.kernel, statistics.median(first), source=choice.source),
        Record(case, MEAN, us=statistics.fmean(first)),
        Record(case, WARM, us=statistics.median(warm)),
    ]


class _Arguments:
    def __init__(self, case: Case, device: torch.device) -> None:
        self._case, self._device = case, device
        self._x = self._zeros(case.rows, case.k)

    def at(self, tokens: int) -> tuple[Any, ...]:
        case = self._case
        if case.projection == "linear":
            return self._x[:tokens], self._dense
        ids = torch.arange(tokens * case.top_k, device=self._device) % case.groups
        if case.projection == "group_gemm":
            return self._x[: len(ids)], self._w13, ids.bincount(minlength=case.groups)
        weights = self._zeros(tokens, case.top_k)
        return self._x[:tokens], self._w13, self._w2, weights, ids.view(tokens, -1)

    @functools.cached_property
    def _dense(self) -> AnyTensor:
        return self._weights(2 * self._case.n, self._case.k)

    @functools.cached_property
    def _w13(self) -> AnyTensor:
        return self._weights(self._case.groups, 2 * self._case.n, self._case.k)

    @functools.cached_property
    def _w2(self) -> AnyTensor:
        return self._weights(self._case.groups, self._case.k, self._case.n)

    def _weights(self, *shape: int) -> AnyTensor:
        if not self._case.format:
            return self._zeros(*shape)
        format, group_size = schemes()[self._case.format]
        return gemm_dispatch.quantize(self._zeros(*shape), format.name, group_size=group_size)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, self._case.dtype), device=self._device)
