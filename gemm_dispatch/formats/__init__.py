"""The quantised formats, a module for each, and how activations lie once they are in one."""

from __future__ import annotations

import functools

import torch

from gemm_dispatch.formats.bf12 import Bf12
from gemm_dispatch.formats.format import MOST_PARTS, Format, Part
from gemm_dispatch.formats.fp8 import Fp8
from gemm_dispatch.formats.fp8_block import Fp8Block, Fp8BlockUe8m0
from gemm_dispatch.formats.groups import blocks
from gemm_dispatch.formats.int4 import Int4
from gemm_dispatch.formats.int4_zp import Int4WithZeroPoints
from gemm_dispatch.formats.int8 import Int8
from gemm_dispatch.formats.mxfp4 import Mxfp4
from gemm_dispatch.formats.nvfp4 import Nvfp4
from gemm_dispatch.formats.w4a8 import Int4Fp8, Mxfp4Fp8
from gemm_dispatch.problem import Operand, Quantization

__all__ = [
    "FORMATS",
    "Format",
    "Part",
    "activation_format",
    "blocks",
    "contiguous_rows",
    "kernels_format",
    "quantized_rows",
    "register",
    "with_inputs",
]

FORMATS: dict[str, Format] = {}


def register(format: Format) -> None:
    if not 2 <= len(format.parts) <= MOST_PARTS:
        raise ValueError(
            f"a format has 2 to {MOST_PARTS} parts, and {format.name} has {len(format.parts)}"
        )
    FORMATS[format.name] = format


for _format in (
    *(Fp8Block, Fp8BlockUe8m0, Fp8, Int8, Bf12),
    *(Int4, Int4WithZeroPoints, Mxfp4, Nvfp4, Int4Fp8, Mxfp4Fp8),
):
    register(_format())


def activation_format(weights: str | None) -> str | None:
    """What plain activations become before they meet weights in this format; None if they stay."""
    return FORMATS[weights].input_format if weights else None


def with_inputs(weights: str, inputs: str) -> str | None:
    """The format with the same weights whose activations are `inputs` or "plain", if any."""
    wanted = FORMATS[weights].published_name, None if inputs == "plain" else inputs
    return next(
        (f.name for f in FORMATS.values() if (f.published_name, f.input_format) == wanted), None
    )


def kernels_format(format: str | None) -> str | None:
    """The format that kernels and tables know it as."""
    return format and (FORMATS[format].runs_as or format)


def quantized_rows(format: str, rows: int, cols: int, groups: int = 1) -> Operand:
    """How activations lie once they are quantised: values and scales contiguous."""
    (group_size,) = FORMATS[format].group_sizes
    scales = Operand.contiguous(groups, rows, blocks(cols, group_size), torch.float32.itemsize)
    return Operand.contiguous(groups, rows, cols, 1, Quantization(format, group_size, scales))


def contiguous_rows(rows: int, cols: int, dtype: torch.dtype, format: str | None = None) -> Operand:
    """Freshly allocated activations: in `format`, or in `dtype` if there is none."""
    return _few_rows(min(rows, 2), cols, dtype, format)  # more rows have the same strides


@functools.lru_cache(1024)
def _few_rows(rows: int, cols: int, dtype: torch.dtype, format: str | None) -> Operand:
    if format:
        return quantized_rows(format, rows, cols)
    return Operand.contiguous(1, rows, cols, dtype.itemsize)
