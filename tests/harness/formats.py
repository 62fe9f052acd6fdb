"""What quantised operands stand for, in float64. It restates the documented rules."""

import torch

from gemm_dispatch import QuantizedTensor
from gemm_dispatch.formats import FORMATS

BLOCK = 128
BYTE_FORMATS = ["fp8_block", "int8", "fp8", "fp8_block_ue8m0"]
W4A8_FORMATS = ["int4_fp8", "mxfp4_fp8"]


def input_format(weights):
    """What the activations that meet `weights` are quantised to, or None."""
    format = weights.format if isinstance(weights, QuantizedTensor) else None
    return format if format in BYTE_FORMATS else "fp8" if format in W4A8_FORMATS else None


def as_input(x, format):
    """`x` as a GEMM sees it, quantised by torch's ops and never by a kernel."""
    if format is None or isinstance(x, QuantizedTensor):
        return x
    group_size = BLOCK if "block" in format else 0
    return QuantizedTensor(
        format, *FORMATS[format].encode(x, group_size, 1), x.shape, x.dtype, group_size, 1
    )


def exact(operand, dtype):
    """Some packed weights are rounded to the activations' `dtype`, and int4_fp8's scales are."""
    if not isinstance(operand, QuantizedTensor):
        return operand.detach().double()
    if operand.format == "int4_fp8":
        operand = operand.with_parts([operand.values, operand.scales.to(dtype)])
    is_rounded = operand.format in ("int4", "int4_zp", "mxfp4", "bf12")
    return operand.dequantize(dtype if is_rounded else torch.float64).detach().double()


def half_steps(magnitudes, format):
    """The most that quantising moves each of `[rows, K]` values of at most these `magnitudes`."""
    if magnitudes.numel() == 0:
        return magnitudes
    largest = magnitudes.amax(1, keepdim=True)
    if format == "int8":
        return (largest / 254).expand_as(magnitudes)
    subnormal = 2**-9 if format == "fp8_block_ue8m0" else 2**-10
    return magnitudes / 16 + largest / 448 * subnormal


def fp8_slack(sum_of_squared_terms):
    """What fp8 tensor cores may lose. Other machines get no allowance.

    Within a block of 128, Hopper cuts each term to 13 bits below the largest term or partial sum,
    which is at most a few times the terms' root sum of squares. For terms of one size this allows
    about 2^-10 * sum|x w| / sqrt(blocks), and unlike that formula it holds with outliers too.
    """
    return sum_of_squared_terms.sqrt() * (2**-7 if torch.cuda.is_available() else 0)
