"""The `torch` backend's GEMM."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gemm_dispatch.backends.contract import GemmFamily, Kernel
from gemm_dispatch.backends.steps.row_by_row import row_by_row
from gemm_dispatch.backends.torch_ops import quantized
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.problem import HALF_DTYPES, Array, Device, Operand, Problem
from gemm_dispatch.torch_versions import HAS_CPU_HALF_MATMUL

_WIDENED_ELEMENTS = 1 << 20


def _direct(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> None:
    out.copy_(x @ w.T if bias is None else torch.addmm(bias, x, w.T))


def _swapped(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """BLAS libraries block their two operands differently, which matters when one is thin."""
    _direct(w, x, None if bias is None else bias.T, out.T)


def _widened(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Multiplies in fp32, a cache-sized slice of the weights at a time."""
    x, step = x.float(), _slice_rows(w)
    for first in range(0, w.shape[0], step):
        cols = slice(first, first + step)
        _direct(x, w[cols].float(), None if bias is None else bias[:, cols].float(), out[:, cols])


def _row_by_row(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> None:
    wide, step = torch.promote_types(x.dtype, torch.float32), _slice_rows(w)
    for first in range(0, w.shape[0], step):
        cols = slice(first, first + step)
        product = row_by_row(w[cols].to(wide).mv, x.to(wide))
        out[:, cols] = product if bias is None else product + bias[:, cols]


def _slice_rows(w: Tensor) -> int:
    return max(_WIDENED_ELEMENTS // max(w.shape[1], 1), 1)


_STRATEGIES: dict[str, Callable[[Tensor, Tensor, Tensor | None, Tensor], None]] = {
    "direct": _direct,
    "swapped": _swapped,
    "widened": _widened,
    "row_by_row": _row_by_row,
}


def _row_ranges(problem: Problem, counts: Tensor | None) -> list[tuple[int, int]]:
    if counts is None or problem.counts is None:
        return [(0, problem.rows)] * problem.groups
    if problem.is_masked:
        return [(0, min(count, problem.stored_rows)) for count in counts.tolist()]
    cumulative = problem.counts.cumulative

    def advance(start: int, entry: int) -> int:
        return min(max(start, entry if cumulative else start + entry), problem.rows)

    return list(itertools.pairwise(itertools.accumulate(counts.tolist(), advance, initial=0)))


def _view(tensor: Tensor, operand: Operand, groups: int, rows: int, cols: int) -> Tensor:
    return tensor.as_strided((groups, rows, cols), operand.strides)


def _array_view(
    array: Array, operand: Operand, groups: int, rows: int, k: int, block_rows: int = 1
) -> Array:
    if isinstance(array, Tensor):
        return _view(array, operand, groups, rows, k)
    quantization = operand.quantization
    assert quantization is not None
    shapes = FORMATS[quantization.format].shapes(
        (groups, rows, k), quantization.group_size, block_rows
    )
    parts = zip(
        quantized.parts_of(array),
        (operand, quantization.scales, *quantization.extras),
        shapes,
        strict=False,
    )
    return quantized.scaled(
        [_view(part, layout, *shape) for part, layout, shape in parts if layout]
    )


def _part(array: Array, *index: int | slice) -> Array:
    if isinstance(array, Tensor):
        return array[index]
    return quantized.scaled([part[index] for part in quantized.parts_of(array)])


def without_autocast(device: Device) -> contextlib.AbstractContextManager[object]:
    if device.handle.type not in ("cpu", "cuda"):
        return contextlib.nullcontext()
    return torch.autocast(device.handle.type, enabled=False)


# By name, how many times each variant pays for streaming the weights, and for the arithmetic.
_WIDE = {"direct": (1, 1), "swapped": (1.1, 1.1)}
_WIDENED = {"widened": (4.0, 1.0)}
_NARROW = {"direct": (1, 6), "swapped": (1.1, 6.6), **_WIDENED}  # most processors have no 16 bits


def roofline_us(problem: Problem) -> tuple[float, float]:
    """For streaming and for arithmetic, on a laptop's processor. A GPU is taken as 100 of those."""
    weights = min(problem.groups, problem.total_rows) * problem.n * problem.k
    flops, speed = (
        2 * problem.total_rows * problem.n * problem.k,
        100 if problem.device.is_cuda else 1,
    )
    return weights * problem.dtype.itemsize / 2e4 / speed, flops / 1e5 / speed


class TorchGemm(GemmFamily[tuple[float, float]]):
    formats, names = None, (*_STRATEGIES, "dequantized")

    def limits(self, problem: Problem) -> list[str]:
        return []

    def variants(self, problem: Problem) -> Mapping[str, tuple[float, float]]:
        if problem.is_quantized:
            return {"dequantized": (8, 1)}
        if problem.batch_invariant:
            return {"row_by_row": (4, 10)}
        if problem.dtype not in HALF_DTYPES:
            return _WIDE
        # Torch lets a GPU's 16-bit matmul round its partial sums.
        is_exact = problem.device.handle.type == "cpu" and not problem.weighs_rows
        has_matmul = problem.dtype == torch.bfloat16 or HAS_CPU_HALF_MATMUL
        return _NARROW if is_exact and has_matmul else _WIDENED

    def estimate_us(self, problem: Problem, variant: tuple[float, float]) -> float:
        streaming, arithmetic = roofline_us(problem)
        return variant[0] * streaming + variant[1] * arithmetic

    def prepare(self, problem: Problem, name: str) -> Kernel:
        multiply: Callable[..., None] = (
            functools.partial(quantized.multiply, problem)
            if problem.is_quantized
            else _STRATEGIES[name]
        )
        block_rows = FORMATS[problem.w.format].block_rows if problem.w.format else 1
        groups, rows, n, k = problem.groups, problem.stored_rows, problem.n, problem.k

        def run(
            x: Array,
            w: Array,
            bias: Tensor | None,
            counts: Tensor | None,
            out: Tensor,
            row_weights: Tensor | None = None,
        ) -> None:
            ranges = _row_ranges(problem, counts)
            with torch.no_grad(), without_autocast(problem.device):
                if problem.counts and not problem.is_masked:
                    out[ranges[-1][1] if ranges else 0 :].zero_()
                x = _array_view(x, problem.x, groups, rows, k)
                w = _array_view(w, problem.w, groups, n, k, block_rows)
                out = _view(out, problem.out, groups, rows, n)
                if bias is not None and problem.bias:
                    bias = _view(bias, problem.bias, groups, 1, n)
                for g, (start, end) in enumerate(ranges):
                    if end <= start:
                        continue
                    own, group_bias = slice(start, end), None if bias is None else bias[g]
                    sums = (
                        out[g, own]
                        if row_weights is None
                        else row_weights.new_empty(end - start, n)
                    )
                    multiply(_part(x, g, own), _part(w, g), group_bias, sums)
                    if row_weights is not None:
                        out[g, own] = sums.mul_(row_weights[own, None])

        return run
