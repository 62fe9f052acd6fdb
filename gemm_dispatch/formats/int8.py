"""`int8`: a scale for each row."""

from __future__ import annotations

import torch

from gemm_dispatch.formats.bytes import RowScaledFormat
from gemm_dispatch.formats.format import FLOAT_SCALES, Part


class Int8(RowScaledFormat):
    name = input_format = "int8"
    parts = Part("values", (torch.int8,)), Part("scales", FLOAT_SCALES)
    largest_value = 127
