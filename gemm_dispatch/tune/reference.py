"""Checks a kernel's result, element by element, against a wider computation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from gemm_dispatch.problem import HALF_DTYPES
from gemm_dispatch.tune.layer_workload import AnyOperands, LayerOperands
from gemm_dispatch.tune.plain_layer import activate, sort_choices
from gemm_dispatch.tune.workload import Operands

_CHUNK_ELEMENTS = 1 << 26
_LAYER_CHUNK_ELEMENTS = 1 << 28

Index = tuple[int | slice, ...]


class Reference:
    """The interval that each output of one of a `Workload`'s calls must lie in.

    A kernel that sums in fp32 is within a small slack of the exact sum, and rounding is monotonic,
    so its output lies between the two ends of that slack, each rounded. This admits any order of
    summation, but no second rounding: `strict=False` makes room for libraries that have one.
    A layer's slack always has room for roundings between its steps.
    """

    def __init__(self, operands: AnyOperands, *, strict: bool = True) -> None:
        self._out = out = operands.out
        self._low, self._high = out.new_zeros(out.shape), out.new_zeros(out.shape)
        pieces = _gemm(operands, strict) if isinstance(operands, Operands) else _layer(operands)
        for where, exact, slack in pieces:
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


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else torch.float64


def _summing_slack(terms: int, dtype: torch.dtype) -> float:
    # Partial sums are about 1 in size. Tensor cores truncate them rather than round, so the error
    # can grow with the terms, not just with their root.
    return (terms + 64) * torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def _gemm(operands: Operands, strict: bool) -> Iterator[tuple[Index, Tensor, float]]:
    """The output in pieces of bounded size, each with its index and its slack."""
    x, w, bias, counts, _ = operands
    wide = _wide(x.dtype)
    groups, n, k = w.shape
    slack = _summing_slack(k, x.dtype) + (0 if strict else 8 * torch.finfo(x.dtype).eps)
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
            yield (*lead, rows, cols), exact, slack


def _layer(call: LayerOperands) -> Iterator[tuple[Index, Tensor, Tensor]]:
    """The same for a layer, a range of tokens at a time."""
    (experts, up, hidden), top_k = call.w13.shape, call.topk_ids.shape[1]
    dtype, all_ids = call.x.dtype, call.local_ids()
    step = max(_LAYER_CHUNK_ELEMENTS // (top_k * max(up, hidden)), 1)
    for first in range(0, len(call.x), step):
        tokens = slice(first, first + step)
        _, order, ends = sort_choices(all_ids[tokens], experts)
        spans = list(itertools.pairwise([0, *ends.tolist()]))
        rows = call.x[tokens].to(_wide(dtype))[order // top_k]
        rows = activate(_ragged(rows, call.w13, call.w13_bias, spans), call.activation.gating)
        noise = _rounding_noise(rows)
        rows = _ragged(rows, call.w2, call.w2_bias, spans)

        weights, unsort = call.topk_weights[tokens], order.argsort().view(-1, top_k)
        rows = rows[unsort].mul_(weights[..., None])
        exact = rows.sum(1)
        # The experts' errors are independent. A term may be rounded before and after its weight.
        roundings = (noise[unsort] * weights).norm(dim=1, keepdim=True) + 2 * rows.abs_().sum(1)
        summing = _summing_slack(hidden + call.w2.shape[2], dtype)
        yield (tokens,), exact, torch.finfo(dtype).eps * roundings + summing


def _rounding_noise(activated: Tensor) -> Tensor:
    """By row, the most epsilons by which rounding gate, up and `activated` moves an output.

    `w2` averages many small errors to their root mean square; the largest one is counted apart.
    """
    size = 3 * activated.norm(dim=1) + 4 * (activated.abs().amax(1) + 1)
    return cast(Tensor, size * activated.shape[1] ** -0.5)


def _ragged(x: Tensor, w: Tensor, bias: Tensor | None, spans: Sequence[tuple[int, int]]) -> Tensor:
    """In `x`'s dtype, and zero in the rows that no expert has."""
    out = x.new_zeros(len(x), w.shape[1])
    for expert, (start, end) in enumerate(spans):
        if end > start:
            rows = torch.mm(x[start:end], w[expert].to(x.dtype).T, out=out[start:end])
            if bias is not None:
                rows += bias[expert]
    return out
