"""`mxfp4`: e2m1, with an e8m0 scale for each 32 of a row."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gemm_dispatch.formats import e2m1, e8m0
from gemm_dispatch.formats.format import Part, Parts, Published, require_shape
from gemm_dispatch.formats.groups import blocks, grouped
from gemm_dispatch.formats.nibbles import PACK, PACK_BYTES, VALUES, NibbleFormat, half_dtype


class Mxfp4(NibbleFormat):
    """Published as gpt-oss's `*_blocks`, perhaps flattened to `[..., N, K / 2]`, and `*_scales`."""

    name = "mxfp4"
    parts = VALUES, Part("scales", (torch.uint8,), is_by_column=True)
    group_sizes = (PACK,)

    def numbers(self, nibbles: Tensor, dtype: torch.dtype) -> Tensor:
        return e2m1.decode(nibbles, dtype)

    def factors(self, scales: Tensor) -> Tensor:
        return e8m0.as_exponent(scales)

    def as_scales(self, factors: Tensor, weights: torch.dtype) -> Tensor:
        return e8m0.nearest(factors)

    def encode(self, weights: Tensor, group_size: int, block_rows: int) -> Parts:
        groups = grouped(weights.float(), group_size)
        scales = _least_scales(groups.abs().amax(dim=-1), half_dtype(weights.dtype))
        nibbles = e2m1.encode(groups, self.factors(scales)[..., None])
        return self.pack(nibbles.flatten(-2)), scales

    def read(
        self, parts: Parts, stated: tuple[int, ...] | None, group_size: int | None
    ) -> Published:
        values, scales = parts
        is_one_matrix_of_blocks = (values.dim(), scales.dim(), values.shape[-1]) == (3, 2, 16)
        if values.dim() > 3 or is_one_matrix_of_blocks:
            if values.shape[-1] != PACK_BYTES:
                raise ValueError(
                    f"values must have shape [..., N, K / 32, 16], got {list(values.shape)}"
                )
            values = values.flatten(-2)
        *rows, k = *values.shape[:-1], 2 * values.shape[-1]
        require_shape("scales", scales, "[..., N, ceil(K / 32)]", (*rows, blocks(k, PACK)))
        return Published(self.repack(values, scales, k), (*rows, k), PACK)


def _least_scales(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """The least powers of two that bring `largest` to 7 or less.

    Clipping 7 to 6 costs no more than rounding 5 does. Every value times its scale fits `dtype`.
    """
    # Adding just under a quarter carries into the exponent from any mantissa over 1.75.
    exponents = (largest.nan_to_num().view(torch.int32) + (2**21 - 1) >> 23) - 2
    half = torch.finfo(dtype)
    least = max(e8m0.BIAS + math.frexp(half.smallest_normal * half.eps)[1], 1)
    greatest = e8m0.BIAS + math.frexp(half.max)[1] - 3
    exponents.clamp_(least, greatest).masked_fill_(~largest.isfinite(), e8m0.NAN)
    return exponents.to(torch.uint8)
