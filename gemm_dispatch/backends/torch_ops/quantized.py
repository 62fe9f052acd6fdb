"""The `torch` backend's product of quantised operands, a slice of an expert's weights at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gemm_dispatch.backends.steps.row_by_row import row_by_row
from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.problem import Array, Problem, Quantization, Scaled

_SLICE_ELEMENTS = 1 << 20
_SLICE_ROWS = 128
_EXACT_K = 1024
"""So many products of int8s sum to at most 2^24, which fp32 holds exactly."""


def parts_of(array: Scaled) -> list[Tensor]:
    return [array.values] if array.scales is None else [array.values, array.scales, *array.extras]


def scaled(parts: Sequence[Tensor]) -> Scaled:
    return Scaled(parts[0], parts[1] if len(parts) > 1 else None, tuple(parts[2:]))


def multiply(problem: Problem, x: Array, w: Scaled, bias: Tensor | None, out: Tensor) -> None:
    """Writes `x[M, K] @ w[N, K].T + bias[1, N]`, for one of `problem`'s groups."""
    quantization, k = problem.w.quantization, problem.k
    assert quantization is not None
    format, x_scales = FORMATS[quantization.format], None
    is_integer = problem.x.format == format.name == "int8"
    if isinstance(x, Tensor):
        wide_x = x.float()
    elif is_integer:
        wide_x, x_scales = x.values.float(), x.scales
    else:
        wide_x = _dequantized(x, problem.x.quantization, k, 1, torch.float32)
    dtype = problem.dtype if format.is_rounded else torch.float32

    unit = math.lcm(_SLICE_ROWS, format.block_rows)
    step = max(_SLICE_ELEMENTS // max(k, 1) // unit, 1) * unit
    for first in range(0, problem.n, step):
        cols = slice(first, first + step)
        row_blocks = slice(first // format.block_rows, blocks(cols.stop, format.block_rows))
        part = scaled([w.values[cols], *(other[row_blocks] for other in parts_of(w)[1:])])
        if format.casts_scales and part.scales is not None:
            part = part._replace(scales=part.scales.to(problem.dtype))
        if is_integer:
            product = _integer_product(wide_x, x_scales, part)
        else:
            wide = _dequantized(part, quantization, k, format.block_rows, dtype)
            product = row_by_row(wide.mv, wide_x) if problem.batch_invariant else wide_x @ wide.T
        out[:, cols] = product if bias is None else product.float() + bias[:, cols]


def _dequantized(
    array: Scaled, quantization: Quantization | None, k: int, block_rows: int, dtype: torch.dtype
) -> Tensor:
    """In fp32, after rounding to `dtype`."""
    assert quantization is not None
    return (
        FORMATS[quantization.format]
        .decode(parts_of(array), k, quantization.group_size, block_rows, dtype)
        .float()
    )


def _integer_product(x: Tensor, x_scales: Tensor | None, w: Scaled) -> Tensor:
    """`x` holds int8s as fp32, since torch has no integer matmul for every shape and device."""
    product = x.new_zeros((len(x), len(w.values)), dtype=torch.int32)
    for x_part, w_part in zip(x.split(_EXACT_K, 1), w.values.split(_EXACT_K, 1), strict=True):
        product += (x_part @ w_part.float().T).int()
    if x_scales is not None:
        product = product * x_scales
    return product if w.scales is None else product * w.scales.T
