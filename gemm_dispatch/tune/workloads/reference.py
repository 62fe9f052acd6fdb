"""Checks a kernel's result, element by element, against a wider computation."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.problem import HALF_DTYPES
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.workloads.base import Operands

CHUNK_ELEMENTS = 1 << 26


class Reference:
    """The interval that each output of one of a `Workload`'s calls must lie in.

    A kernel that sums in fp32 is within a small slack of the exact sum, and rounding is monotonic,
    so its output lies between the two ends of that slack, each rounded. This admits any order of
    summation, but no second rounding: `strict=False` makes room for libraries that have one.
    A layer's slack always has room for roundings between its steps. Quantised operands count
    as the values they stand for, so that the format's own error hides no kernel's.
    """

    def __init__(self, operands: Operands, *, strict: bool = True) -> None:
        self._out = out = operands.out
        self._low, self._high = out.new_zeros(out.shape), out.new_zeros(out.shape)
        for where, exact, slack in operands.exact(strict):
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
        step = max(CHUNK_ELEMENTS * result.shape[-2] // result.numel(), 1)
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


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else torch.float64


def widened(tensor: AnyTensor, dtype: torch.dtype) -> Tensor:
    """Its values in a call whose result is `dtype`, to which some formats round their weights."""
    if isinstance(tensor, QuantizedTensor):
        is_rounded = FORMATS[tensor.format].is_rounded
        tensor = tensor.to(dtype).dequantize(dtype if is_rounded else wide(dtype))
    return tensor.to(wide(dtype))


def is_summed_short(activations: str | None) -> bool:
    """Tensor cores keep only 13 or 14 bits of a block's sum of quantised floats."""
    return activations is not None and FORMATS[activations].values_dtype.is_floating_point


def summing_slack(terms: int, dtype: torch.dtype) -> float:
    # Partial sums are about 1 in size. Tensor cores truncate them rather than round, so the error
    # can grow with the terms, not just with their root.
    return (terms + 64) * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
