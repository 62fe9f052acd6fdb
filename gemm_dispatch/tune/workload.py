"""Random operands for a table key, with weights that come from memory rather than cache."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.dispatch.table_key import AnyKey, Key
from gemm_dispatch.ops.dense import batched_gemm_problem
from gemm_dispatch.ops.grouped import group_gemm_problem
from gemm_dispatch.problem import VECTOR_BYTES, Problem
from gemm_dispatch.tune.routing import lopsided_counts, sample_counts

_MAX_CALLS = 64
_ASSUMED_CACHE_BYTES = 32 << 20
_RANDOM_PERIOD = 4_194_301  # prime, so no tile or stride lines up with it


class Operands(NamedTuple):
    """One call's tensors, in the order that kernels take them.

    `w` is `[E, N, K]`. `x` and `out` are `[T, .]` when there are `counts`, else `[E, M, .]`.
    """

    x: Tensor
    w: Tensor
    bias: Tensor | None
    counts: Tensor | None
    out: Tensor

    def problem(self) -> Problem:
        if self.counts is None:
            return batched_gemm_problem(self.x, self.w.mT, bias=self.bias, out=self.out)
        return group_gemm_problem(self.x, self.w, self.counts, bias=self.bias, out=self.out)


class Supply:
    """Random arrays for a key, and how many it takes for weights to come from memory."""

    def __init__(self, key: AnyKey, group_elements: int, device: torch.device, seed: int) -> None:
        self.device = device
        self._dtype: torch.dtype = getattr(torch, key.dtype)
        self._alignment = key.alignment
        self._generator = torch.Generator(device).manual_seed(seed)
        self._group_bytes = group_elements * self._dtype.itemsize
        self._bytes_per_lap = 4 * _cache_bytes(device)

    def _copies(self, groups: int, *, routed: bool) -> int:
        # Two calls may pick the same expert of the same copy; a larger pool makes that rare.
        pool_bytes = self._bytes_per_lap * (4 if routed else 1)
        return min(math.ceil(pool_bytes / (groups * self._group_bytes)), _MAX_CALLS)

    def _calls_to_flush(self, groups_read: int) -> int:
        bytes_read = max(groups_read, 1) * self._group_bytes
        return min(math.ceil(self._bytes_per_lap / bytes_read), _MAX_CALLS)

    def _random(self, shape: tuple[int, ...], layout: str, std: float = 1.0) -> Tensor:
        """Normal values, in the key's alignment class and with its last two dims in `layout`."""
        *groups, rows, cols = shape
        itemsize, alignment = self._dtype.itemsize, self._alignment
        unit = alignment // itemsize
        outer, inner = (cols, rows) if layout == "col" else (rows, cols)
        step = 2 * unit if layout == "strided" else 1
        pitch = -(-inner * step // unit) * unit
        if layout != "row":
            pitch = max(pitch, 2 * unit)  # a pitch of 1 would make it a row layout
        strides = (outer * pitch, *((step, pitch) if layout == "col" else (pitch, step)))
        offset = alignment % VECTOR_BYTES // itemsize

        # Repeating one block is far quicker than drawing gigabytes.
        size = offset + math.prod(groups) * outer * pitch
        block = torch.empty(min(size, _RANDOM_PERIOD), device=self.device)
        block = block.normal_(std=std, generator=self._generator).to(self._dtype)
        storage = block.repeat(-(-size // len(block)))
        return storage.as_strided(shape, strides[-len(shape) :], offset)


class Workload(Supply):
    """One key's weights, kept for every number of rows. Each product has a variance of 1."""

    def __init__(self, key: Key, device: torch.device, seed: int = 0) -> None:
        super().__init__(key, key.n * key.k, device, seed)
        self.key = key
        self.weights = [
            self._random((key.groups, key.n, key.k), key.w_layout, std=key.k**-0.5)
            for _ in range(self._copies(key.groups, routed=key.is_ragged))
        ]
        self.bias = self._random((key.groups, key.n), "row") if key.bias else None
        self._activations: dict[int, tuple[Tensor, Tensor]] = {}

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

    def _activations_of(self, rows: int) -> tuple[Tensor, Tensor]:
        if rows not in self._activations:
            self._activations.clear()
            key = self.key
            lead = (rows,) if key.is_ragged else (key.groups, rows)
            x = self._random((*lead, key.k), key.x_layout)
            self._activations[rows] = x, self._random((*lead, key.n), key.out_layout)
        return self._activations[rows]


def _groups_read(counts: Tensor) -> int:
    return int(counts.count_nonzero()) // len(counts)


def _cache_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _ASSUMED_CACHE_BYTES
    properties = torch.cuda.get_device_properties(device)
    return getattr(properties, "L2_cache_size", 0) or _ASSUMED_CACHE_BYTES
