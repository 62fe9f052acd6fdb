"""The quantised formats, and which of them quantise their activations."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from gemm_dispatch.problem import Operand, Quantization


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    values_dtype: torch.dtype
    block_rows: int
    """How many rows of the weights share a scale. Each row of activations has its own."""
    group_sizes: tuple[int, ...]
    """How many values along K may share a scale, the default first; 0 for all."""
    scales_dtypes: tuple[torch.dtype, ...]
    """What the weights' scales may be, with uint8 for e8m0. Activations' are fp32."""
    zero_byte: int = 0
    """A byte of values that are all 0."""
    casts_scales: bool = False
    """Whether the scales take the dtype that the weights are cast to."""


_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FP8_SCALES = (torch.float32, torch.bfloat16, torch.uint8)
FORMATS = {
    format.name: format
    for format in (
        Format("fp8_block", 8, torch.float8_e4m3fn, 128, (128,), _FP8_SCALES),
        Format("int8", 8, torch.int8, 1, (0,), _FLOATS),
        Format("int4", 4, torch.uint8, 1, (128, 64, 32), _FLOATS, 0x88, casts_scales=True),
        Format("mxfp4", 4, torch.uint8, 1, (32,), (torch.uint8,)),
    )
}


def activation_format(weights: str | None) -> str | None:
    """What plain activations become before they meet weights in this format; None if they stay."""
    return weights if weights in ("fp8_block", "int8") else None


def blocks(size: int, block: int) -> int:
    """How many scales cover `size` values, `block` to each, or all to one if `block` is 0."""
    return (size + block - 1) // block if block else 1


def quantized_rows(format: str, rows: int, cols: int, groups: int = 1) -> Operand:
    """How activations lie once they are quantised: values and scales contiguous."""
    (group_size,) = FORMATS[format].group_sizes
    scales = Operand.contiguous(groups, rows, blocks(cols, group_size), torch.float32.itemsize)
    values = Operand.contiguous(groups, rows, cols, 1)
    return replace(values, quantization=Quantization(format, group_size, scales))


def contiguous_rows(rows: int, cols: int, dtype: torch.dtype, format: str | None = None) -> Operand:
    """Freshly allocated activations: in `format`, or in `dtype` if there is none."""
    if format:
        return quantized_rows(format, rows, cols)
    return Operand.contiguous(1, rows, cols, dtype.itemsize)
