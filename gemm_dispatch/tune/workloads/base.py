"""What each kind of workload provides. Its weights come from memory rather than cache."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.dispatch.table_key import AnyKey, Key, schemes
from gemm_dispatch.problem import Problem
from gemm_dispatch.torch_versions import HAS_CPU_HALF_MATMUL
from gemm_dispatch.tune.timer import cache_bytes
from gemm_dispatch.tune.workloads.arrays import RandomArrays
from gemm_dispatch.tune.workloads.baseline import is_capturable
from gemm_dispatch.tune.workloads.routing import ZIPF_EXPONENTS

MAX_CALLS = 64
CACHES_PER_LAP = 4
"""A workload's calls together read this many times the cache's size in weights."""
_DTYPES = "float16", "bfloat16", "float32", "float64", "int32"

Pieces = Iterator[tuple[tuple[int | slice, ...], Tensor, Tensor | float]]
"""An exact output in pieces of bounded size, each between its index and its slack."""


class Operands(ABC):
    """One call, as a dataclass. It unpacks to its kernels' arguments."""

    x: Any
    out: Tensor

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abstractmethod
    def problem(self) -> Any: ...

    @abstractmethod
    def exact(self, strict: bool) -> Pieces: ...

    @abstractmethod
    def weight_bytes_read(self) -> int: ...

    @abstractmethod
    def _in_torch(self, problem: Any) -> Callable[[], Tensor]: ...

    def gemms(self) -> Sequence[Problem]:
        return [self.problem()]

    def baseline(self) -> Callable[[], Tensor]:
        """The same call without this library."""
        problem = self.problem()
        if problem.dtype == torch.float16 and not (problem.device.is_cuda or HAS_CPU_HALF_MATMUL):
            return functools.partial(self._in_float32, replace(problem, dtype=torch.float32))
        return self._in_torch(problem)

    def baseline_is_capturable(self) -> bool:
        return all(map(is_capturable, self.gemms()))

    def _in_float32(self, problem: Any) -> Tensor:
        halves = (n for n, t in vars(self).items() if getattr(t, "dtype", None) == torch.float16)
        wide = type(self)(**vars(self) | {name: getattr(self, name).float() for name in halves})
        return wide._in_torch(problem)().half()


class Workload(ABC):
    """One key's weights, made at the first call and kept for every number of rows."""

    solves: type
    groups: int
    group_bytes: float
    """The size of one group's weights, less their scales."""
    row_elements: int
    """How many a checked call needs for each row, in its dtype."""
    routed_experts = 0
    """How many a token chooses among; 0 if nothing is routed."""
    has_host_counts = False
    rounds = 5
    most_candidates: int | None = None

    def __init__(self, key: AnyKey, device: torch.device, caches: int = CACHES_PER_LAP) -> None:
        self.key, self.device, self._caches = key, device, caches
        self.is_quantized = any(key.schemes.values())
        require(key.dtype in _DTYPES, "its dtype is unknown")
        require(key.alignment in (1, 2, 4, 8, 16), "its alignment is unknown")
        require({*key.layouts.values()} <= {"row", "col", "strided"}, "a layout is unknown")
        for operand, scheme in key.schemes.items():
            if scheme:
                require(scheme in schemes(), f"the format {scheme} is not registered here")
                is_stored = key.layouts[operand] == "row" or not schemes()[scheme][0].is_packed
                require(is_stored and key.dtype != "float64", f"no op takes {scheme} so")
        self.dtype: torch.dtype = getattr(torch, key.dtype)
        self._random = RandomArrays(self.dtype, key.alignment, device, seed=0)
        self._plain: Workload | None = None
        self._describe()

    @staticmethod
    def key_from(op: str, **fields: Any) -> AnyKey:
        return Key(op, **fields)

    @abstractmethod
    def _describe(self) -> None:
        """Vets what is its own in the key, and sets the sizes above."""

    @abstractmethod
    def calls(
        self, rows: int, routing: str = "uniform", top_k: int = 1, seed: int = 0, at_least: int = 1
    ) -> Sequence[Operands]:
        """Calls that together read several times the cache's size.

        If they are routed, they have `at_least` so many routings. `top_k` is for keys without one.
        """

    def lopsided_calls(self, rows: int) -> Sequence[Operands]:
        """One expert takes nearly every row."""
        return []

    def suites(self, rows: int, top_k: int) -> list[Sequence[Operands]]:
        """The calls under each routing."""
        routings = ZIPF_EXPONENTS if self.routed_experts else ["uniform"]
        return [self.calls(rows, routing, top_k) for routing in routings]

    @property
    def formats(self) -> set[str | None]:
        """Its problems'."""
        own = (scheme for operand, scheme in self.key.schemes.items() if operand != "x")
        return {schemes()[scheme][0].name if scheme else None for scheme in own}

    def unquantized(self) -> Workload:
        """The same shapes in plain tensors."""
        if self.is_quantized and self._plain is None:
            self._plain = type(self)(_unquantized(self.key), self.device)
        return self._plain or self

    def bytes_needed(self, rows: int, new_weights: Iterable[Workload]) -> float:
        """For a checked call, and one copy of the weights of each of those."""
        weights = sum(each.groups * each.group_bytes for each in new_weights)
        return rows * self.row_elements * self.dtype.itemsize + weights

    def _require_sizes(self, *sizes: int, narrowest: torch.dtype) -> None:
        require(all(0 < size < 2**31 for size in sizes), "a size is 0 or too large")
        is_aligned = self.key.alignment >= narrowest.itemsize or self.is_quantized
        require(is_aligned, "it is aligned to less than an element")

    def _itemsize(self, scheme: str) -> float:
        return schemes()[scheme][0].bits / 8 if scheme else self.dtype.itemsize

    def _weight_copies(self) -> int:
        # Two calls may pick the same expert of the same copy; a larger pool makes that rare.
        caches = self._caches + (3 * CACHES_PER_LAP if self.routed_experts else 0)
        return calls_to_flush(self.groups * self.group_bytes, self.device, caches)

    def _calls_to_flush(self, groups_read: int) -> int:
        return calls_to_flush(max(groups_read, 1) * self.group_bytes, self.device, self._caches)


def calls_to_flush(bytes_read: float, device: torch.device, caches: int = CACHES_PER_LAP) -> int:
    return min(math.ceil(caches * cache_bytes(device) / bytes_read), MAX_CALLS)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _unquantized(key: AnyKey) -> AnyKey:
    """The key of the same shapes in plain tensors. `int_matmul`'s are bfloat16."""
    dtype = "bfloat16" if key.dtype == "int32" else key.dtype
    key = replace(key, dtype=dtype, alignment=max(key.alignment, getattr(torch, dtype).itemsize))
    if isinstance(key, Key):
        return replace(key, x_scheme="", w_scheme="")
    return replace(key, w13_scheme="", w2_scheme="")
