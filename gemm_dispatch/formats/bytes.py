"""What the 8-bit formats share. Activations can be in these too, with the kernels' very bits."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.formats.format import Format, Parts, Published
from gemm_dispatch.formats.groups import for_each_row, grouped, ungrouped
from gemm_dispatch.formats.rows import one_for_each_row

_LEAST_MAGNITUDE = 2.0**-100
_MANTISSA = 2**23 - 1


class ByteFormat(Format):
    """Each block's largest magnitude becomes the largest value."""

    bits = 8
    largest_value: int

    def encode(self, weights: Tensor, group_size: int, block_rows: int) -> Parts:
        groups, limit = grouped(weights.detach(), group_size), self.largest_value
        largest = groups.abs().amax(dim=-1).float()
        if block_rows > 1:
            largest = grouped(largest.mT, block_rows).amax(dim=-1).mT
        # No division, which torch rounds differently on each device.
        scales = largest.clamp(min=_LEAST_MAGNITUDE) * (1 / limit)
        if self.has_power_scales:
            powers = (scales.view(torch.int32) + _MANTISSA & ~_MANTISSA).view(torch.float32)
            scales = powers.where(scales.isfinite(), scales)
        values = groups.float() * for_each_row(scales.reciprocal(), weights, block_rows)
        values.clamp_(-limit, limit)
        if not self.values_dtype.is_floating_point:
            values.round_().nan_to_num_()  # the scale keeps the NaN
        # As bytes, since old versions of torch cannot allocate fp8 in their deterministic mode.
        narrow = weights.new_empty(weights.shape, dtype=torch.uint8).view(self.values_dtype)
        return narrow.copy_(ungrouped(values, weights.shape[-1])), scales.contiguous()

    def decode(
        self, parts: Parts, k: int, group_size: int, block_rows: int, dtype: torch.dtype
    ) -> Tensor:
        (values, scales), wide = parts, torch.promote_types(dtype, torch.float32)
        groups = grouped(values.to(wide), group_size)
        groups *= for_each_row(self.factors(scales).to(wide), values, block_rows)
        return ungrouped(groups, k).to(dtype).contiguous()

    def factors(self, scales: Tensor) -> Tensor:
        return scales


class RowScaledFormat(ByteFormat):
    group_sizes = (0,)

    def read(
        self, parts: Parts, stated: tuple[int, ...] | None, group_size: int | None
    ) -> Published:
        values, scales = parts
        scales = one_for_each_row("scales", scales, values.shape[:-1])
        return Published((values, scales), tuple(values.shape), 0)
