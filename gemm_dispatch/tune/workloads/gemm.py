"""A GEMM's operands, reference and baseline."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from gemm_dispatch.dispatch.table_key import Key, schemes
from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.dense import batched_gemm_problem
from gemm_dispatch.ops.grouped import group_gemm_problem
from gemm_dispatch.ops.integer import int_matmul_problem, int_scaled_matmul_problem
from gemm_dispatch.ops.linear import linear_problem
from gemm_dispatch.problem import VECTOR_BYTES, Array, Problem
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.workloads import baseline, reference
from gemm_dispatch.tune.workloads.arrays import for_kernels, format_of, plain
from gemm_dispatch.tune.workloads.base import Operands, Pieces, Workload, require
from gemm_dispatch.tune.workloads.routing import lopsided_counts, sample_counts


@dataclass(frozen=True)
class GemmOperands(Operands):
    """`w` is `[E, N, K]`. `x` and `out` are `[T, .]` when there are `counts`, else `[E, M, .]`.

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

    def weight_bytes_read(self) -> int:
        read = len(self.w) if self.counts is None else int(self.counts.count_nonzero())
        return read * self.w[0].nbytes

    def exact(self, strict: bool) -> Pieces:
        (groups, n, k), dtype, x_format = self.w.shape, self.out.dtype, format_of(self.x)
        slack = 0.0
        if dtype.is_floating_point:
            slack = reference.summing_slack(k, dtype) + (
                0 if strict else 8 * torch.finfo(dtype).eps
            )
        if self.counts is None:
            ranges = [(0, self.x.shape[1])] * groups
        else:
            ranges = list(itertools.pairwise(itertools.accumulate(self.counts.tolist(), initial=0)))
        col_step = min(max(reference.CHUNK_ELEMENTS // k, 1), n)
        row_step = max(reference.CHUNK_ELEMENTS // max(col_step, k), 1)
        for group, (start, end) in enumerate(ranges):
            if start == end:
                continue
            lead, xs = ((group,), self.x[group]) if self.counts is None else ((), self.x)
            weights = self.w[group]
            if format_of(weights):  # its rows may share scales, and so cannot be taken apart
                weights = reference.widened(weights, dtype)
            for row, col in itertools.product(range(start, end, row_step), range(0, n, col_step)):
                rows, cols = slice(row, min(row + row_step, end)), slice(col, col + col_step)
                x, w = (reference.widened(part, dtype) for part in (xs[rows], weights[cols]))
                exact = x @ w.T
                if self.bias is not None:
                    exact += self.bias[group, cols]
                yield (*lead, rows, cols), exact, slack + _truncation(x, w, x_format)

    def _in_torch(self, problem: Problem) -> Callable[[], Tensor]:
        x, w, bias, counts = plain(self.x), plain(self.w), self.bias, self.counts
        if counts is None:
            if problem.groups == 1:
                row = None if bias is None else bias[0]
                return functools.partial(functional.linear, x[0], w[0], row)
            if bias is None:
                return functools.partial(torch.bmm, x, w.mT)
            return functools.partial(torch.baddbmm, bias[:, None], x, w.mT)
        if baseline.grouped_mm_takes(problem):
            offsets = counts.cumsum(0, dtype=torch.int32).to(x.device)
            return functools.partial(torch._grouped_mm, x, w.mT, offsets)
        return functools.partial(baseline.loop, x, w, bias, counts)


class GemmWorkload(Workload):
    """Each product has a variance of 1. `rows` is in all when ragged, and else for each group."""

    key: Key
    solves = Problem

    def _describe(self) -> None:
        key = self.key
        self._require_sizes(key.groups, key.n, key.k, narrowest=self.dtype)
        inputs = ("",) if key.alignment == VECTOR_BYTES else ("", "x", "x,w")
        require(key.aligned in inputs, "its alignments contradict each other")
        require(_some_op_has_formats(key), "no op takes its formats so")
        self.groups, self.group_bytes = key.groups, key.n * key.k * self._itemsize(key.w_scheme)
        # The output, and two bounds for each routing.
        self.row_elements = (key.k + 5 * key.n) * (1 if key.is_ragged else key.groups)
        if key.is_ragged:
            self.routed_experts, self.has_host_counts = key.groups, key.host_counts
        self._activations: dict[int, tuple[AnyTensor, Tensor]] = {}

    @functools.cached_property
    def _weights(self) -> list[tuple[AnyTensor, Tensor | None]]:
        """Each copy, with the one bias."""
        key, random = self.key, self._random.aligned_to(self.key.alignment_of("w"))
        shape = key.groups, key.n, key.k
        copies = [
            random.weights(shape, key.w_layout, key.w_scheme) for _ in range(self._weight_copies())
        ]
        bias = self._random.normal(shape[:2], "row") if key.bias else None
        return [(w, bias) for w in copies]

    def calls(
        self, rows: int, routing: str = "uniform", top_k: int = 1, seed: int = 0, at_least: int = 1
    ) -> list[GemmOperands]:
        if not self.key.is_ragged:
            weights, (x, out) = self._weights, self._activations_of(rows)
            return [GemmOperands(x, *copy, None, out) for copy in weights]
        sample = functools.partial(
            sample_counts, routing, rows, self.groups, top_k, seed=seed, device=self.device
        )
        # Enough for the worst case, in which every token picks the same experts.
        fewest_read = top_k if rows < self.groups else self.groups // 2
        counts = sample(samples=self._calls_to_flush(fewest_read))
        calls = self.calls_with(counts[: self._calls_to_flush(_groups_read(counts))])
        return calls if len(calls) >= at_least else self.calls_with(sample(samples=at_least))

    def lopsided_calls(self, rows: int) -> list[GemmOperands]:
        return self.calls_with(lopsided_counts(rows, self.key.groups))

    def calls_with(self, counts: Tensor) -> list[GemmOperands]:
        """Calls that take the rows of `counts[samples, E]` in turn; all must have one sum."""
        weights, (x, out) = self._weights, self._activations_of(int(counts[0].sum()))
        on_host = self.key.host_counts or self.device.type == "cpu"
        counts = counts.cpu().long() if on_host else counts.to(self.device)
        calls = self._calls_to_flush(_groups_read(counts))
        return [
            GemmOperands(x, *weights[i % len(weights)], counts[i % len(counts)], out)
            for i in range(max(calls, len(counts)))
        ]

    def _activations_of(self, rows: int) -> tuple[AnyTensor, Tensor]:
        if rows not in self._activations:
            self._activations.clear()
            key = self.key
            lead = (rows,) if key.is_ragged else (key.groups, rows)
            random = self._random.aligned_to(key.alignment_of("x"))
            x = random.activations((*lead, key.k), key.x_layout, key.x_scheme)
            if key.w_scheme and not key.is_ragged:  # these ops allocate their own results
                out = torch.empty(*lead, key.n, dtype=self.dtype, device=self.device)
            else:
                out = self._random.normal((*lead, key.n), key.out_layout)
            self._activations[rows] = x, out
        return self._activations[rows]


def _groups_read(counts: Tensor) -> int:
    return int(counts.count_nonzero()) // len(counts)


def _some_op_has_formats(key: Key) -> bool:
    if key.dtype == "int32":  # `int_matmul`
        is_lone = (key.op, key.groups, key.bias) == ("batched_gemm", 1, False)
        return is_lone and key.x_scheme == key.w_scheme == "int8"
    if not key.w_scheme:
        return not key.x_scheme
    is_paired = (key.x_scheme or None) == schemes()[key.w_scheme][0].input_format
    return is_paired and (key.is_ragged or key.groups == 1)


def _truncation(x: Tensor, w: Tensor, x_format: str | None) -> Tensor | float:
    """What short sums may drop. Blocks err independently."""
    if not (x_format and reference.is_summed_short(x_format)):
        return 0
    count = blocks(x.shape[1], *FORMATS[x_format].group_sizes)
    return (x.abs() @ w.abs().T).mul_(2**-10 * count**-0.5)
