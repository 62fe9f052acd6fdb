"""`fp8_block`: e4m3, with a scale for each 128 × 128 weights or 1 × 128 activations."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.formats import e8m0
from gemm_dispatch.formats.bytes import ByteFormat
from gemm_dispatch.formats.format import Part


class Fp8Block(ByteFormat):
    """Published as DeepSeek's and Qwen's `weight` and `weight_scale_inv`."""

    name = input_format = "fp8_block"
    parts = (
        Part("values", (torch.float8_e4m3fn,)),
        Part("scales", (torch.float32, torch.bfloat16, torch.uint8)),
    )
    block_rows, group_sizes, largest_value = 128, (128,), 448

    def factors(self, scales: Tensor) -> Tensor:
        return e8m0.exactly(scales) if scales.dtype == torch.uint8 else scales


class Fp8BlockUe8m0(Fp8Block):
    """For `scale_fmt: ue8m0`, which asks that activations' scales be powers of two as well."""

    name = input_format = "fp8_block_ue8m0"
    has_power_scales, runs_as = True, Fp8Block.name
