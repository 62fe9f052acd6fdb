"""Checks a kernel's result, element by element, against a wider computation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gemm_dispatch.problem import HALF_DTYPES
from gemm_dispatch.tune.workload import Operands

_CHUNK_ELEMENTS = 1 << 26


class Reference:
    """The interval that each output of one of a `Workload`'s calls must lie in.

    A kernel that sums in fp32 is within a small slack of the exact sum, and rounding is monotonic,
    so its output lies between the two ends of that slack, each rounded. This admits any order of
    summation, but no second rounding: `strict=False` makes room for libraries that have one.
    """

    def __init__(self, operands: Operands, *, strict: bool = True) -> None:
        out, dtype = operands.out, operands.out.dtype
        self._out = out
        self._low, self._high = out.new_zeros(out.shape), out.new_zeros(out.shape)
        # Partial sums are about 1 in size. Tensor cores truncate them rather than round, so the
        # error can grow with K, not just with its root.
        accumulator = torch.promote_types(dtype, torch.float32)
        slack = (operands.w.shape[-1] + 64) * torch.finfo(accumulator).eps
        if not strict:
            slack += 8 * torch.finfo(dtype).eps
        for where, exact in _products(operands):
            torch.sub(exact, slack, out=self._low[where])
            torch.add(exact, slack, out=self._high[where])

    def check(self, run: Callable[[], object]) -> str | None:
        """Poisons the call's `out`, has `run` write it, and says what is wrong, if anything."""
        self._out.fill_(torch.nan)
        run()
        return self.mismatch(self._out)

    def mismatch(self, result: Tensor) -> str | None:
        """What is wrong with `result`, or None if every element is right."""
        if result.shape != self._low.shape:
            return f"the shape is {list(result.shape)}, expected {list(self._low.shape)}"
        step = max(_CHUNK_ELEMENTS * result.shape[-2] // result.numel(), 1)
        for first in range(0, result.shape[-2], step):
            got, low, high = (
                tensor[..., first : first + step, :] for tensor in (result, self._low, self._high)
            )
            right = got.clamp(low, high) == got  # false for NaN
            if not right.all():
                flat = right.flatten().byte().argmin()
                at = tuple(int(i) for i in torch.unravel_index(flat, right.shape))
                index = [*at[:-2], first + at[-2], at[-1]]
                return f"out{index} is {got[at]:.6g}, expected {low[at]:.6g} to {high[at]:.6g}"
        return None


def _products(operands: Operands) -> Iterator[tuple[tuple[int | slice, ...], Tensor]]:
    """The output in pieces of bounded size, each with its index."""
    x, w, bias, counts, _ = operands
    wide = torch.float32 if x.dtype in HALF_DTYPES else torch.float64
    groups, n, k = w.shape
    if counts is None:
        ranges = [(0, x.shape[1])] * groups
    else:
        ranges = list(itertools.pairwise(itertools.accumulate(counts.tolist(), initial=0)))
    col_step = min(max(_CHUNK_ELEMENTS // k, 1), n)
    row_step = max(_CHUNK_ELEMENTS // max(col_step, k), 1)
    for group, (start, end) in enumerate(ranges):
        lead = (group,) if counts is None else ()
        for row, col in itertools.product(range(start, end, row_step), range(0, n, col_step)):
            rows, cols = slice(row, min(row + row_step, end)), slice(col, col + col_step)
            exact = x[(*lead, rows)].to(wide) @ w[group, cols].to(wide).T
            if bias is not None:
                exact += bias[group, cols]
            yield (*lead, rows, cols), exact
