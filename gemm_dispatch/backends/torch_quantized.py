"""The `torch` backend's product of quantised operands, a slice of an expert's weights at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.backends.torch_rows import row_by_row
from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.problem import Array, Problem, Quantization, Scaled
from gemm_dispatch.quant import codec

_SLICE_ELEMENTS = 1 << 20
_SLICE_ROWS = FORMATS["fp8_block"].block_rows
_EXACT_K = 1024
"""So many products of int8s sum to at most 2^24, which fp32 holds exactly."""


def multiply(problem: Problem, x: Array, w: Scaled, bias: Tensor | None, out: Tensor) -> None:
    """Writes `x[M, K] @ w[N, K].T + bias[1, N]`, for one of `problem`'s groups."""
    quantization, k = problem.w.quantization, problem.k
    assert quantization is not None
    format = FORMATS[quantization.format]
    x_scales = None
    if isinstance(x, Tensor):
        wide_x = x.float()
    elif format.name == "int8":
        wide_x, x_scales = x.values.float(), x.scales
    else:
        wide_x = _dequantized(x, quantization, k, 1, torch.float32)

    step = max(_SLICE_ELEMENTS // max(k, 1) // _SLICE_ROWS, 1) * _SLICE_ROWS
    for first in range(0, problem.n, step):
        cols = slice(first, first + step)
        scale_rows = slice(first // format.block_rows, blocks(cols.stop, format.block_rows))
        part = Scaled(w.values[cols], None if w.scales is None else w.scales[scale_rows])
        if format.name == "int8":
            product = _integer_product(wide_x, x_scales, part)
        else:
            dtype = problem.dtype if format.bits == 4 else torch.float32
            wide = _dequantized(part, quantization, k, format.block_rows, dtype)
            product = row_by_row(wide.mv, wide_x) if problem.batch_invariant else wide_x @ wide.T
        out[:, cols] = product if bias is None else product.float() + bias[:, cols]


def _dequantized(
    array: Scaled, quantization: Quantization, k: int, block_rows: int, dtype: torch.dtype
) -> Tensor:
    """In fp32, after rounding to `dtype`."""
    assert array.scales is not None
    format, group_size = quantization.format, quantization.group_size
    values, scales = array.values, array.scales
    return codec.dequantize(format, values, scales, k, group_size, block_rows, dtype).float()


def _integer_product(x: Tensor, x_scales: Tensor | None, w: Scaled) -> Tensor:
    """`x` holds int8s as fp32, since torch has no integer matmul for every shape and device."""
    product = x.new_zeros((len(x), len(w.values)), dtype=torch.int32)
    for x_part, w_part in zip(x.split(_EXACT_K, 1), w.values.split(_EXACT_K, 1), strict=True):
        product += (x_part @ w_part.float().T).int()
    if x_scales is not None:
        product = product * x_scales
    return product if w.scales is None else product * w.scales.T
