"""The `torch` backend: one matmul per group, for CPU tensors and installs without kernels."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gemm_dispatch.backends import torch_prenorm, torch_quantized
from gemm_dispatch.backends.base import Backend, Kernel, PrenormKernel
from gemm_dispatch.backends.layer_steps import TorchSteps
from gemm_dispatch.backends.torch_rows import row_by_row
from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.prenorm_problem import PrenormProblem
from gemm_dispatch.problem import HALF_DTYPES, Array, Device, Operand, Problem, Scaled
from gemm_dispatch.quant.codec import packed_size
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
    quantization, scales = operand.quantization, array.scales
    assert quantization is not None
    if scales is not None and quantization.scales:
        sizes = blocks(rows, block_rows), blocks(k, quantization.group_size)
        scales = _view(scales, quantization.scales, groups, *sizes)
    cols = packed_size(k) if FORMATS[quantization.format].bits == 4 else k
    return Scaled(_view(array.values, operand, groups, rows, cols), scales)


def _part(array: Array, *index: int | slice) -> Array:
    if isinstance(array, Tensor):
        return array[index]
    return Scaled(array.values[index], None if array.scales is None else array.scales[index])


def _without_autocast(device: Device) -> contextlib.AbstractContextManager[object]:
    if device.handle.type not in ("cpu", "cuda"):
        return contextlib.nullcontext()
    return torch.autocast(device.handle.type, enabled=False)


class TorchBackend(Backend):
    name = "torch"
    revision = 1

    def missing(self, device: Device) -> str | None:
        return None

    def refusals(self, problem: Problem) -> list[str]:
        return []

    def candidates(self, problem: Problem) -> dict[str, float]:
        weights = min(problem.groups, problem.total_rows) * problem.n * problem.k
        flops = 2 * problem.total_rows * problem.n * problem.k
        # Bytes and FLOPs per µs of a laptop's processor; a GPU is taken as 100 of those.
        speed = 100 if problem.device.is_cuda else 1
        streaming, arithmetic = weights * problem.dtype.itemsize / 2e4 / speed, flops / 1e5 / speed
        if problem.is_quantized:
            return {"dequantized": 8 * streaming + arithmetic}
        if problem.batch_invariant:
            return {"row_by_row": 4 * streaming + 10 * arithmetic}
        if problem.weighs_rows:
            return {"widened": 4 * streaming + arithmetic}
        if problem.dtype not in HALF_DTYPES:
            return {"direct": streaming + arithmetic, "swapped": 1.1 * (streaming + arithmetic)}
        widened = {"widened": 4 * streaming + arithmetic}
        if problem.device.handle.type != "cpu":
            return widened  # torch lets a GPU's 16-bit matmul round its partial sums
        if problem.dtype == torch.float16 and not HAS_CPU_HALF_MATMUL:
            return widened
        # Most processors have no 16-bit arithmetic.
        direct = streaming + 6 * arithmetic
        return {"direct": direct, "swapped": 1.1 * direct, **widened}

    def prepare(self, problem: Problem, candidate: str) -> Kernel:
        multiply: Callable[..., None] = (
            functools.partial(torch_quantized.multiply, problem)
            if problem.is_quantized
            else _STRATEGIES[candidate]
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
            with torch.no_grad(), _without_autocast(problem.device):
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

    def layer_steps(self, chunk: LayerProblem) -> TorchSteps:
        return TorchSteps(chunk)

    def prenorm_refusals(self, problem: PrenormProblem) -> list[str]:
        return []

    def prenorm_candidates(self, problem: PrenormProblem) -> dict[str, float]:
        return {"widened": self.candidates(replace(problem, groups=1))["direct"]}

    def prepare_prenorm(self, problem: PrenormProblem, candidate: str) -> PrenormKernel:
        def run(a: Tensor, b: Tensor, d: Tensor, s: Tensor) -> None:
            with torch.no_grad(), _without_autocast(problem.device):
                torch_prenorm.multiply(problem, a, b, d, s)

        return run
