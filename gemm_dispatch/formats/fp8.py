"""`fp8`: e4m3, with a scale for each output channel or token."""

from __future__ import annotations

import torch

from gemm_dispatch.formats.bytes import RowScaledFormat
from gemm_dispatch.formats.format import FLOAT_SCALES, Part


class Fp8(RowScaledFormat):
    """Published as compressed-tensors' and ModelOpt's `weight` and `weight_scale`."""

    name = input_format = "fp8"
    parts = Part("values", (torch.float8_e4m3fn,)), Part("scales", FLOAT_SCALES)
    largest_value = 448
