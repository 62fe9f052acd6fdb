"""Checks a kernel's result, element by element, against a wider computation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from gemm_dispatch.backends.torch_prenorm import round_to_tf32
from gemm_dispatch.formats import FORMATS, activation_format, blocks
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.prenorm_problem import parts_of_k
from gemm_dispatch.problem import HALF_DTYPES
from gemm_dispatch.quant import codec
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.arrays import SCALE_SPREAD
from gemm_dispatch.tune.layer_workload import LayerOperands
from gemm_dispatch.tune.plain_layer import activate, sort_choices
from gemm_dispatch.tune.prenorm_workload import PrenormOperands
from gemm_dispatch.tune.workload import Operands
from gemm_dispatch.tune.workloads import AnyOperands

_CHUNK_ELEMENTS = 1 << 26
_LAYER_CHUNK_ELEMENTS = 1 << 28
_FP8_SUM_EPS = 2**-8
"""A rounding that outweighs what fp8 tensor cores drop from their sums."""
_TF32_EPS = 2**-10
_DEVIATIONS = 7
"""A normal error exceeds so many once in 4e11 elements."""

Index = tuple[int | slice, ...]
Experts = Iterator[tuple[slice, int, Tensor]]
"""The rows, the index and the wide weights of each expert that has rows."""


class Reference:
    """The interval that each output of one of a `Workload`'s calls must lie in.

    A kernel that sums in fp32 is within a small slack of the exact sum, and rounding is monotonic,
    so its output lies between the two ends of that slack, each rounded. This admits any order of
    summation, but no second rounding: `strict=False` makes room for libraries that have one.
    A layer's slack always has room for roundings between its steps. Quantised operands count
    as the values they stand for, so that the format's own error hides no kernel's.
    """

    def __init__(self, operands: AnyOperands, *, strict: bool = True) -> None:
        self._out = out = operands.out
        self._low, self._high = out.new_zeros(out.shape), out.new_zeros(out.shape)
        for where, exact, slack in _pieces(operands, strict):
            self._low[where], self._high[where] = exact - slack, exact + slack

    def check(self, run: Callable[[], object]) -> str | None:
        """Poisons the call's `out`, has `run` write it, and says what is wrong, if anything."""
        poison(self._out)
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
                at = tuple((~right).nonzero()[0].tolist())
                index = [*at[:-2], first + at[-2], at[-1]]
                form = ".6g" if result.is_floating_point() else "d"
                value, least, most = (format(t[at].item(), form) for t in (got, low, high))
                return f"out{index} is {value}, expected {least} to {most}"
        return None


def poison(result: Tensor) -> None:
    """Fills `result` with what no check accepts."""
    result.fill_(torch.nan if result.is_floating_point() else torch.iinfo(result.dtype).min)


def _pieces(call: AnyOperands, strict: bool) -> Iterator[tuple[Index, Tensor, Tensor | float]]:
    """The output in pieces of bounded size, each with its index and its slack."""
    if isinstance(call, LayerOperands):
        return _layer(call)
    return _prenorm(call, strict) if isinstance(call, PrenormOperands) else _gemm(call, strict)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else torch.float64


def _widened(tensor: AnyTensor, dtype: torch.dtype) -> Tensor:
    """The values that it has in a call whose result is `dtype`."""
    if isinstance(tensor, QuantizedTensor):
        tensor = tensor.dequantize(dtype if FORMATS[tensor.format].bits == 4 else _wide(dtype))
    return tensor.to(_wide(dtype))


def _format(tensor: AnyTensor) -> str | None:
    return tensor.format if isinstance(tensor, QuantizedTensor) else None


def _summing_slack(terms: int, dtype: torch.dtype) -> float:
    # Partial sums are about 1 in size. Tensor cores truncate them rather than round, so the error
    # can grow with the terms, not just with their root.
    return (terms + 64) * torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def _gemm(call: Operands, strict: bool) -> Iterator[tuple[Index, Tensor, Tensor | float]]:
    (groups, n, k), dtype = call.w.shape, call.out.dtype
    slack = 0.0
    if dtype.is_floating_point:
        slack = _summing_slack(k, dtype) + (0 if strict else 8 * torch.finfo(dtype).eps)
    if call.counts is None:
        ranges = [(0, call.x.shape[1])] * groups
    else:
        ranges = list(itertools.pairwise(itertools.accumulate(call.counts.tolist(), initial=0)))
    col_step = min(max(_CHUNK_ELEMENTS // k, 1), n)
    row_step = max(_CHUNK_ELEMENTS // max(col_step, k), 1)
    for group, (start, end) in enumerate(ranges):
        if start == end:
            continue
        lead, xs = ((group,), call.x[group]) if call.counts is None else ((), call.x)
        weights = call.w[group]
        if _format(weights):  # its rows may share scales, and so cannot be taken apart
            weights = _widened(weights, dtype)
        for row, col in itertools.product(range(start, end, row_step), range(0, n, col_step)):
            rows, cols = slice(row, min(row + row_step, end)), slice(col, col + col_step)
            x, w = _widened(xs[rows], dtype), _widened(weights[cols], dtype)
            exact = x @ w.T
            if call.bias is not None:
                exact += call.bias[group, cols]
            truncation = _fp8_truncation(x, w) if _format(xs) == "fp8_block" else 0
            yield (*lead, rows, cols), exact, slack + truncation


def _prenorm(call: PrenormOperands, strict: bool) -> Iterator[tuple[Index, Tensor, Tensor | float]]:
    (m, k), n, b = call.x.shape, len(call.w), round_to_tf32(call.w).double()
    slack, step = _summing_slack(k, torch.float32), max(_CHUNK_ELEMENTS // k, 1)
    other_rounding = 0 if strict else 8 * _TF32_EPS
    for (part, ks), first in itertools.product(
        enumerate(parts_of_k(k, len(call.out))), range(0, m, step)
    ):
        a = call.x[first : first + step, ks].double()
        d, s, end = (a @ b[:, ks].T).flatten(), a.square().sum(1), first + len(a)
        yield (part, slice(first * n, end * n)), d, slack + other_rounding
        yield (part, slice(m * n + first, m * n + end)), s, slack * s


def _fp8_truncation(x: Tensor, w: Tensor) -> Tensor:
    """Hopper's fp8 tensor cores keep 13 or 14 bits of a block's sum. Blocks err independently."""
    (block,) = FORMATS["fp8_block"].group_sizes
    return (x.abs() @ w.abs().T).mul_(2**-10 * blocks(x.shape[1], block) ** -0.5)


def _layer(call: LayerOperands) -> Iterator[tuple[Index, Tensor, Tensor]]:
    """A range of tokens at a time."""
    (experts, up, hidden), top_k = call.w13.shape, call.topk_ids.shape[1]
    dtype, all_ids = call.x.dtype, call.local_ids()
    x_format, inner_format = (activation_format(_format(w)) for w in (call.w13, call.w2))
    eps = max(torch.finfo(dtype).eps, _FP8_SUM_EPS if x_format == "fp8_block" else 0)
    step = max(_LAYER_CHUNK_ELEMENTS // (top_k * max(up, hidden)), 1)
    for first in range(0, len(call.x), step):
        tokens = slice(first, first + step)
        _, order, ends = sort_choices(all_ids[tokens], experts)
        spans = list(itertools.pairwise([0, *ends.tolist()]))
        weights, unsort = call.topk_weights[tokens], order.argsort().view(-1, top_k)

        rows = _as_multiplied(call.x[tokens], x_format)[order // top_k]
        rows = _ragged(rows, _experts(call.w13, dtype, spans), call.w13_bias, up)
        activated = activate(rows, call.activation.gating)
        rows = _ragged(activated, _experts(call.w2, dtype, spans), call.w2_bias, hidden)
        rows = rows[unsort].mul_(weights[..., None])
        exact = rows.sum(1)

        # The experts' errors are independent. A term may be rounded before and after its weight.
        noise = _rounding_noise(activated) * (SCALE_SPREAD if _format(call.w2) else 1)
        roundings = (noise[unsort] * weights).norm(dim=1, keepdim=True) + 2 * rows.abs_().sum(1)
        slack = eps * roundings + _summing_slack(hidden + call.w2.shape[2], dtype)
        if inner_format:
            squares = ((at, e, w.square()) for at, e, w in _experts(call.w2, dtype, spans))
            rows = _ragged(_quantizing_variance(activated, inner_format), squares, None, hidden)
            variance = rows[unsort].mul_(weights[..., None].square()).sum(1)
            slack += _DEVIATIONS * variance.sqrt_()
        yield (tokens,), exact, slack


def _as_multiplied(x: Tensor, format: str | None) -> Tensor:
    """A layer's input, wide. Every kernel quantises it to the same bits."""
    if format is None:
        return x.to(_wide(x.dtype))
    (values, scales), (group_size,) = codec.quantize_rows(x, format), FORMATS[format].group_sizes
    assert scales is not None
    return codec.dequantize(format, values, scales, x.shape[1], group_size, 1, _wide(x.dtype))


def _rounding_noise(activated: Tensor) -> Tensor:
    """By row, the most epsilons by which rounding gate, up and `activated` moves an output.

    `w2` averages many small errors to their root mean square; the largest one is counted apart.
    """
    size = 3 * activated.norm(dim=1) + 4 * (activated.abs().amax(1) + 1)
    return cast(Tensor, size * activated.shape[1] ** -0.5)


def _quantizing_variance(activated: Tensor, format: str) -> Tensor:
    """Of each value's error, which is uniform over one step of the format.

    The least change to a value can tip it to the next step, so the reference leaves these values
    as they are. A step of e4m3 is from 1/16 to 1/8 of the value.
    """
    sizes = activated.abs()
    steps = sizes * (3 / 32) if format == "fp8_block" else sizes.amax(1, keepdim=True) / 127
    return (steps.square() / 12).expand_as(sizes).contiguous()


def _experts(w: AnyTensor, dtype: torch.dtype, spans: Sequence[tuple[int, int]]) -> Experts:
    for expert, (start, end) in enumerate(spans):
        if end > start:
            yield slice(start, end), expert, _widened(w[expert], dtype)


def _ragged(x: Tensor, experts: Experts, bias: Tensor | None, n: int) -> Tensor:
    """Zero in the rows that no expert has."""
    out = x.new_zeros(len(x), n)
    for at, expert, w in experts:
        rows = torch.mm(x[at], w.T, out=out[at])
        if bias is not None:
            rows += bias[expert]
    return out
