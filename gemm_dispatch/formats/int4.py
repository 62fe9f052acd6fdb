"""`int4`: -8 to 7, with a float scale for each 32, 64 or 128 of a row, or for all of it."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.formats.format import FLOAT_SCALES, Part, Parts, Published, one_of, require_shape
from gemm_dispatch.formats.groups import blocks, grouped, ungrouped
from gemm_dispatch.formats.nibbles import VALUES, NibbleFormat, half_dtype

_ZERO = 8
"""The nibble that stands for 0."""
NIBBLES_PER_WORD = 8
_FP32_EXPONENT = 0x7F800000


class Int4(NibbleFormat):
    """Published as compressed-tensors' `weight_packed` and `weight_scale`."""

    name = "int4"
    parts: tuple[Part, ...] = VALUES, Part("scales", FLOAT_SCALES, is_by_column=True)
    group_sizes, zero_byte, casts_scales = (128, 64, 32, 0), 0x11 * _ZERO, True

    def scales_dtype(self, weights: torch.dtype) -> torch.dtype:
        return half_dtype(weights)

    def numbers(self, nibbles: Tensor, dtype: torch.dtype) -> Tensor:
        return (nibbles.view(torch.int8) - _ZERO).to(dtype)

    def encode(self, weights: Tensor, group_size: int, block_rows: int) -> Parts:
        groups = grouped(weights.float(), group_size)
        # With 5 significant bits, a scale times a value of 3 bits is exact even in bf16.
        scales = scales_for(groups.abs().amax(dim=-1).double() * (1 / 7.5), 5, weights.dtype)
        values = (groups / scales[..., None]).nan_to_num_().round_().clamp_(-8, 7)
        return self.pack(ungrouped(values.add_(_ZERO).to(torch.uint8), weights.shape[-1])), scales

    def published_dtypes(self, part: Part) -> tuple[torch.dtype, ...]:
        return (torch.int32,) if part is VALUES else part.dtypes

    def read(
        self, parts: Parts, stated: tuple[int, ...] | None, group_size: int | None
    ) -> Published:
        words, scales = parts[:2]
        *rows, k = *words.shape[:-1], NIBBLES_PER_WORD * words.shape[-1]
        if stated and blocks(stated[-1], NIBBLES_PER_WORD) == words.shape[-1]:
            k = stated[-1]
        sizes = self.group_sizes if group_size is None else [group_size]
        shapes = {size: (*rows, blocks(k, size)) for size in sizes}
        dims = f"[..., N, ceil(K / {one_of([str(size or 'K') for size in sizes])})]"
        require_shape("scales", scales, dims, *shapes.values())

        size = next(size for size in sizes if shapes[size] == scales.shape)
        groups = scales.shape[-1]
        if not group_size and groups > 1 and k % groups == 0 and k // groups != size:
            raise ValueError(
                f"{groups} scales for K = {k} could be for groups of {size}, the last one short, "
                f"or of {k // groups}, which {self.name} cannot take; if the former, "
                f"pass group_size={size}"
            )
        return Published(self.repack(words, scales, k), (*rows, k), size)


def scales_for(least: Tensor, bits: int, weights: torch.dtype) -> Tensor:
    """Rounds up to so many significant bits. `least` is in fp64, where all devices agree on it."""
    least, half = least.float(), torch.finfo(half_dtype(weights))
    binades = (least.view(torch.int32) & _FP32_EXPONENT).view(torch.float32)
    steps = (binades / 2 ** (bits - 1)).clamp_(min=half.smallest_normal * half.eps)
    return least.div_(steps).ceil_().mul_(steps)
