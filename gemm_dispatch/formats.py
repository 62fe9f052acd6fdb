"""The quantised formats, and which calls quantise their activations."""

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


FORMATS = {
    format.name: format
    for format in (
        Format("fp8_block", 8, torch.float8_e4m3fn, 128, (128,)),
        Format("int8", 8, torch.int8, 1, (0,)),
        Format("int4", 4, torch.uint8, 1, (128, 64, 32)),
        Format("mxfp4", 4, torch.uint8, 1, (32,)),
    )
}

# An `fp8_block` call this small would spend longer quantising its activations than it saves.
DECODE_ROWS = 16
DECODE_TOKENS = 4


def activation_format(weights: str | None, *, is_decode: bool) -> str | None:
    """What plain activations become before they meet weights in this format; None if they stay."""
    return weights if weights == "int8" or (weights == "fp8_block" and not is_decode) else None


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
