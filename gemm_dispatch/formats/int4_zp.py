"""`int4_zp`: as `int4`, but each group has its own nibble for 0."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.formats.format import Part, Parts, Published, require_shape
from gemm_dispatch.formats.groups import blocks, grouped, ungrouped
from gemm_dispatch.formats.int4 import NIBBLES_PER_WORD, Int4, scales_for
from gemm_dispatch.formats.nibbles import nibbles_of

_ZERO_POINTS = Part("zero_points", (torch.uint8,), is_by_column=True)
_LARGEST_ZERO = 16
"""GPTQ stores one less, so whoever unpacks its nibbles may get this."""


class Int4WithZeroPoints(Int4):
    """Published as `int4` is, with compressed-tensors' `weight_zero_point`."""

    name = "int4_zp"
    parts = *Int4.parts, _ZERO_POINTS

    def encode(self, weights: Tensor, group_size: int, block_rows: int) -> Parts:
        groups = grouped(weights.float(), group_size)
        least, most = groups.amin(dim=-1).clamp_(max=0), groups.amax(dim=-1).clamp_(min=0)
        scales = scales_for((most.double() - least) * (1 / 15), 8, weights.dtype)
        zeros = (-least / scales).nan_to_num_().round_()
        values = (groups / scales[..., None]).nan_to_num_().round_().add_(zeros[..., None])
        nibbles = ungrouped(values.clamp_(0, 15).to(torch.uint8), weights.shape[-1])
        return self.pack(nibbles), scales, zeros

    def decode(
        self, parts: Parts, k: int, group_size: int, block_rows: int, dtype: torch.dtype
    ) -> Tensor:
        packs, scales, zeros = parts
        groups = grouped(self.unpack(packs, k).to(dtype), group_size) - zeros[..., None]
        return ungrouped(groups.mul_(scales.to(dtype)[..., None]), k).contiguous()

    def published_dtypes(self, part: Part) -> tuple[torch.dtype, ...]:
        return super().published_dtypes(part) + (torch.int32,) * (part is _ZERO_POINTS)

    def read(
        self, parts: Parts, stated: tuple[int, ...] | None, group_size: int | None
    ) -> Published:
        weights, zeros = super().read(parts, stated, group_size), parts[2]
        *leading, n, groups = shape = parts[1].shape
        if zeros.dtype == torch.int32:
            words = *leading, blocks(n, NIBBLES_PER_WORD), groups
            require_shape("zero_points", zeros, "[..., ceil(N / 8), groups]", words)
            zeros = nibbles_of(zeros.mT)[..., :n].mT
        require_shape("zero_points", zeros, "[..., N, groups]", tuple(shape))
        if not zeros.is_meta and (zeros > _LARGEST_ZERO).any():
            raise ValueError(f"zero_points must be from 0 to {_LARGEST_ZERO}, got {zeros.max()}")
        return weights._replace(parts=(*weights.parts, _ZERO_POINTS.copied(zeros)))
