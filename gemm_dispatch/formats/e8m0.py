"""Scales that are a byte of exponent."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.torch_versions import E8M0_DTYPES

BIAS, NAN = 127, 255


def as_bytes(scales: Tensor) -> Tensor:
    """The same memory in a dtype that every torch has. Other scales stay as they are."""
    return scales.view(torch.uint8) if scales.dtype in E8M0_DTYPES else scales


def nearest(factors: Tensor) -> Tensor:
    return (factors.log2().round() + BIAS).to(torch.uint8)


def as_exponent(scales: Tensor) -> Tensor:
    """As kernels widen them: the least, 2^-127, comes out as 0, and NaN as infinity."""
    return (scales.to(torch.int32) << 23).view(torch.float32)


def exactly(scales: Tensor) -> Tensor:
    powers = as_exponent(scales).masked_fill_(scales == 0, 2.0**-BIAS)
    return powers.masked_fill_(scales == NAN, torch.nan)
