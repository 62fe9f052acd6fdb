"""Quantises rows of activations: one kernel where it runs, else the same steps in torch's ops."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gemm_dispatch.backends.extension import kernels, why_no_steps
from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Device, Operand, Scaled, dtype_name
from gemm_dispatch.quant import codec

Quantizer = Callable[[Tensor], Scaled]


def quantize_rows(x: Tensor, format: str) -> Scaled:
    """`x` is 2-D, with any strides. The values and the scales are contiguous."""
    misalignment = x.data_ptr() % VECTOR_BYTES
    return plan_quantizer(format, x.device, x.dtype, x.shape, x.stride(), misalignment)(x)


@functools.lru_cache(maxsize=1024)
def plan_quantizer(
    format: str,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int],
    strides: tuple[int, int],
    misalignment: int = 0,
) -> Quantizer:
    """`quantize_rows` for callers that know their `x` in advance, and so can skip the look-up."""
    described = Device.of(device)
    if why_no_steps(described) or dtype not in (*HALF_DTYPES, torch.float32) or 0 in shape:
        return functools.partial(_quantize_with_torch, format=format)
    layout = Operand.of((1, *shape), (0, *strides), misalignment, dtype.itemsize)
    return _kernel_quantizer(format, described.handle.index, dtype, *shape, layout)


def empty_rows(beside: Tensor, format: str, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Room for quantised activations' values and scales, on the device of `beside`."""
    described = FORMATS[format]
    scales_shape = shape[0], blocks(shape[1], *described.group_sizes)
    return (
        beside.new_empty(size=shape, dtype=described.values_dtype),
        beside.new_empty(size=scales_shape, dtype=torch.float32),
    )


def _quantize_with_torch(x: Tensor, format: str) -> Scaled:
    return codec.quantize_rows(x.contiguous(), format)


def _kernel_quantizer(
    format: str, card: int, dtype: torch.dtype, rows: int, cols: int, layout: Operand
) -> Quantizer:
    module = kernels()
    with torch.cuda.device(card):
        launch = module.plan_quantize(
            card,
            getattr(module.Format, format),
            getattr(module.DType, dtype_name(dtype)),
            rows,
            cols,
            module.TokenLayout(layout.row, layout.col, layout.alignment == VECTOR_BYTES),
        )
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def quantize(x: Tensor) -> Scaled:
        if current_device() != card:
            with torch.cuda.device(card):
                return quantize(x)
        values, scales = empty_rows(x, format, (rows, cols))
        launch(current_stream(card), x.data_ptr(), values.data_ptr(), scales.data_ptr())
        return Scaled(values, scales)

    return quantize
