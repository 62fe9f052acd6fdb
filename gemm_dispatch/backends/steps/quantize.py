"""Quantises rows of activations: one kernel where it runs, else the same steps in torch's ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gemm_dispatch.backends.native.extension import kernels, why_no_steps
from gemm_dispatch.backends.native.launch import address, on_card
from gemm_dispatch.backends.native.shapes import native_dtype, native_layout, native_quantization
from gemm_dispatch.formats import FORMATS, blocks, kernels_format, quantized_rows
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Device, Operand, Scaled

Quantizer = Callable[[Tensor, Tensor | None, Tensor | None], Scaled]
STEP_DTYPES = *HALF_DTYPES, torch.float32
"""Those that the compiled steps take."""
_COMPILED_FORMATS = "fp8_block", "fp8", "int8"


def quantize_rows(
    x: Tensor,
    format: str,
    counts: Tensor | None = None,
    row_tokens: Tensor | None = None,
    *,
    beside_sort: bool = False,
) -> Scaled:
    """`x` is 2-D, with any strides. The values and the scales are contiguous.

    With `device_counts`, its rows are as many equal buffers, and only the valid ones matter.
    With int32 `row_tokens`, it is of `x[row_tokens]`.
    With `beside_sort`, a layer's sort was launched last, and the two run at once.
    """
    shape = x.shape if row_tokens is None else (len(row_tokens), x.shape[1])
    layout = shape, x.stride(), x.data_ptr() % VECTOR_BYTES
    buffers = 1 if counts is None else len(counts)
    quantizer = plan_quantizer(format, x.device, x.dtype, *layout, buffers, beside_sort)
    return quantizer(x, counts, row_tokens)


def device_counts(counts: Tensor, x: Tensor) -> Tensor | None:
    """The valid rows of `x[E, M, K]` as the steps read them; None if they would have to be sent."""
    if not counts.is_cuda:
        return None
    return (
        counts if counts.dtype == torch.int32 else counts.clamp(0, x.shape[1]).int()
    ).contiguous()


@functools.lru_cache(maxsize=1024)
def plan_quantizer(
    format: str,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int],
    strides: tuple[int, int],
    misalignment: int,
    buffers: int,
    beside_sort: bool = False,
) -> Quantizer:
    described = Device.of(device)
    has_kernel = kernels_format(format) in _COMPILED_FORMATS and dtype in STEP_DTYPES
    if not has_kernel or 0 in shape or why_no_steps(described):
        return lambda x, counts, row_tokens: quantize_in_torch(x, format, row_tokens)
    layout = Operand.of((1, *shape), (0, *strides), misalignment, dtype.itemsize)
    return _kernel_quantizer(format, described, dtype, shape, buffers, layout, beside_sort)


def empty_rows(beside: Tensor, format: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Room for quantised activations' values and scales, on the device of `beside`."""
    described = FORMATS[format]
    scales_shape = *shape[:-1], blocks(shape[-1], *described.group_sizes)
    return (
        beside.new_empty(size=shape, dtype=described.values_dtype),
        beside.new_empty(size=scales_shape, dtype=torch.float32),
    )


def quantize_in_torch(x: Tensor, format: str, row_tokens: Tensor | None = None) -> Scaled:
    x = x if row_tokens is None else x.index_select(0, row_tokens)
    values, scales = FORMATS[format].encode(x.contiguous(), FORMATS[format].group_sizes[0], 1)
    return Scaled(values, scales)


def _kernel_quantizer(
    format: str,
    device: Device,
    dtype: torch.dtype,
    shape: tuple[int, int],
    buffers: int,
    layout: Operand,
    beside_sort: bool,
) -> Quantizer:
    rows, cols = shape
    card, current_stream = device.handle.index, torch._C._cuda_getCurrentRawStream
    native_format = native_quantization(quantized_rows(format, rows, cols).quantization)
    sizes = rows, rows // buffers, cols
    launch = on_card(device, kernels().plan_quantize)(
        card, native_format, native_dtype(dtype), *sizes, native_layout(layout), beside_sort
    )

    def quantize(x: Tensor, counts: Tensor | None, row_tokens: Tensor | None) -> Scaled:
        values, scales = empty_rows(x, format, shape)
        launch(
            current_stream(card),
            x.data_ptr(),
            address(counts),
            address(row_tokens),
            values.data_ptr(),
            scales.data_ptr(),
        )
        return Scaled(values, scales)

    return on_card(device, quantize)
