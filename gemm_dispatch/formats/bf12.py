"""`bf12`: bf16's sign and mantissa, and 4 bits of exponent below an e8m0 scale for each 128.

csrc/quant/formats.h defines the order of its bits.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gemm_dispatch.formats import e8m0
from gemm_dispatch.formats.format import Format, Part, Parts, Published
from gemm_dispatch.formats.groups import blocks, grouped, ungrouped

_BALE, _BALE_BYTES = 64, 96
_MANTISSA_BITS, _TOP_EXPONENT = 7, 15
_MAGNITUDE, _INFINITY, _TOPS = 0x7FFF, 0x7F80, 0x87
_LARGEST_FP16 = 65280.0  # that is a bf16 too
_BIAS = 113
"""A value is the bf16 of its bits times 2 to this power, and so is under 4."""


class Bf12(Format):
    """Weights in another dtype are first rounded to bf16."""

    name = "bf12"
    bits, is_packed, is_rounded = 12, True, True
    parts = Part("values", (torch.uint8,)), Part("scales", (torch.uint8,), is_by_column=True)
    group_sizes, half_dtypes = (128,), (torch.bfloat16,)

    def stored_size(self, k: int) -> int:
        return _BALE_BYTES * blocks(k, _BALE)

    def as_scales(self, factors: Tensor, weights: torch.dtype) -> Tensor:
        return e8m0.nearest(factors)

    def encode(self, weights: Tensor, group_size: int, block_rows: int) -> Parts:
        """In integers, since devices differ on subnormals."""
        bits = grouped(_as_bf16(weights).view(torch.int16), group_size)
        magnitudes = bits & _MAGNITUDE
        largest = magnitudes.amax(dim=-1)
        binades = ((largest >> _MANTISSA_BITS) - _TOP_EXPONENT).clamp_(min=0)
        lowered = _lowered(magnitudes, binades[..., None])
        # Kernels read a NaN scale as infinite, which makes a NaN of 0.
        lowered.masked_fill_(magnitudes > _INFINITY, 0)
        scales = (binades + e8m0.BIAS - _BIAS).masked_fill_(largest >= _INFINITY, e8m0.NAN)
        values = ungrouped(lowered | bits & ~_MAGNITUDE, weights.shape[-1])
        return _pack(values), scales.to(torch.uint8)

    def decode(
        self, parts: Parts, k: int, group_size: int, block_rows: int, dtype: torch.dtype
    ) -> Tensor:
        groups = grouped(_unpack(parts[0])[..., :k].float() * 2.0**_BIAS, group_size)
        groups *= e8m0.as_exponent(parts[1])[..., None]
        return ungrouped(groups, k).to(dtype).contiguous()

    def read(
        self, parts: Parts, stated: tuple[int, ...] | None, group_size: int | None
    ) -> Published:
        raise ValueError("no checkpoint is published in bf12; `quantize` makes it from bf16")


def _as_bf16(weights: Tensor) -> Tensor:
    """The largest are rounded down, or they would come back infinite."""
    if weights.dtype == torch.bfloat16:
        return weights
    largest = _LARGEST_FP16 if weights.dtype == torch.float16 else torch.finfo(torch.bfloat16).max
    return weights.where(weights.isinf(), weights.clamp(-largest, largest)).bfloat16()


def _lowered(magnitudes: Tensor, binades: Tensor) -> Tensor:
    """Halves them so many times. Those that become subnormal are rounded."""
    exponents = (magnitudes >> _MANTISSA_BITS).clamp_(min=1)
    significands = magnitudes - (exponents - 1 << _MANTISSA_BITS)
    lost = (binades + 1 - exponents).clamp_(0, _MANTISSA_BITS + 2)
    subnormals = (2 * significands >> lost) + 1 >> 1
    return subnormals.where(lost > 0, magnitudes - (binades << _MANTISSA_BITS))


def _pack(values: Tensor) -> Tensor:
    """int16 `[..., K]` as whole bales."""
    # A bale holds k = 32 p + 16 c + 8 j + 2 t + i in plane c, as byte 2 j + i of word 2 t + p.
    planes = _reordered(grouped(values, _BALE), (2, 2, 2, 4, 2), (1, 3, 0, 2, 4))
    planes = planes.unflatten(-1, (2, 8, 4))
    first, second = (planes >> 8).to(torch.uint8).unbind(-3)
    tops = first | second << 4 | (second >> 4).roll(1, -1)
    return torch.cat((planes.to(torch.uint8), tops[..., None, :, :]), dim=-3).flatten(-4)


def _unpack(bales: Tensor) -> Tensor:
    """The bf16 of each value's bits."""
    planes = bales.unflatten(-1, (bales.shape[-1] // _BALE_BYTES, 3, 8, 4))
    tops = planes[..., 2, :, :]
    highs = torch.stack((tops, tops >> 4 | (tops << 4).roll(-1, -1)), dim=-3) & _TOPS
    values = (highs.to(torch.int16) << 8 | planes[..., :2, :, :]).flatten(-3)
    return _reordered(values, (2, 4, 2, 2, 2), (2, 0, 3, 1, 4)).flatten(-2).view(torch.bfloat16)


def _reordered(values: Tensor, digits: Sequence[int], order: Sequence[int]) -> Tensor:
    """Permutes the digits of the last index."""
    last = values.dim() - 1
    split = torch.unflatten(values, -1, digits)
    return split.permute(*range(last), *(last + digit for digit in order)).flatten(last)
