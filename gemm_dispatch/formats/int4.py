"""`int4`: -8 to 7, with a float scale for each 32, 64 or 128 of a row."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.formats.format import FLOAT_SCALES, Part, Parts, Published, one_of, require_shape
from gemm_dispatch.formats.groups import blocks, grouped, ungrouped
from gemm_dispatch.formats.nibbles import VALUES, NibbleFormat, half_dtype

_ZERO = 8
"""The nibble that stands for 0."""
_NIBBLES_PER_WORD = 8
_FP32_EXPONENT = 0x7F800000


class Int4(NibbleFormat):
    """Published as compressed-tensors' `weight_packed` and `weight_scale`."""

    name = "int4"
    parts = VALUES, Part("scales", FLOAT_SCALES, is_by_column=True)
    group_sizes, zero_byte, casts_scales = (128, 64, 32), 0x11 * _ZERO, True

    def scales_dtype(self, weights: torch.dtype) -> torch.dtype:
        return half_dtype(weights)

    def numbers(self, nibbles: Tensor, dtype: torch.dtype) -> Tensor:
        return (nibbles.view(torch.int8) - _ZERO).to(dtype)

    def encode(self, weights: Tensor, group_size: int, block_rows: int) -> Parts:
        groups, half = grouped(weights.float(), group_size), torch.finfo(half_dtype(weights.dtype))
        # In fp64, so that every device rounds the quotient alike.
        least_scales = (groups.abs().amax(dim=-1).double() * (1 / 7.5)).float()
        # Rounded up to 5 significant bits, a scale times a value of 3 is exact even in bf16.
        binades = (least_scales.view(torch.int32) & _FP32_EXPONENT).view(torch.float32)
        steps = (binades / 16).clamp_(min=half.smallest_normal * half.eps)
        scales = (least_scales / steps).ceil_() * steps
        values = (groups / scales[..., None]).nan_to_num_().round_().clamp_(-8, 7)
        return self.pack(ungrouped(values.add_(_ZERO).to(torch.uint8), weights.shape[-1])), scales

    def published_dtypes(self, part: Part) -> tuple[torch.dtype, ...]:
        return (torch.int32,) if part is VALUES else part.dtypes

    def read(
        self, parts: Parts, stated: tuple[int, ...] | None, group_size: int | None
    ) -> Published:
        words, scales = parts
        *rows, k = *words.shape[:-1], _NIBBLES_PER_WORD * words.shape[-1]
        if stated and blocks(stated[-1], _NIBBLES_PER_WORD) == words.shape[-1]:
            k = stated[-1]
        sizes = [group_size] if group_size else self.group_sizes
        shapes = {size: (*rows, blocks(k, size)) for size in sizes}
        dims = f"[..., N, ceil(K / {one_of([str(size) for size in sizes])})]"
        require_shape("scales", scales, dims, *shapes.values())

        size, groups = (
            next(size for size in sizes if shapes[size] == scales.shape),
            scales.shape[-1],
        )
        if not group_size and groups > 1 and k % groups == 0 and k // groups != size:
            raise ValueError(
                f"{groups} scales for K = {k} could be for groups of {size}, the last one short, "
                f"or of {k // groups}, which int4 cannot take; if the former, "
                f"pass group_size={size}"
            )
        return Published(self.repack(words, scales, k), (*rows, k), size)
