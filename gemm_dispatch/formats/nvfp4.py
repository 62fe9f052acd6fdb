"""`nvfp4`: e2m1, with an e4m3 scale for each 16 of a row, and an fp32 one for all of it."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.formats import e2m1
from gemm_dispatch.formats.format import Part, Parts, Published, require_shape
from gemm_dispatch.formats.groups import blocks, grouped, ungrouped
from gemm_dispatch.formats.nibbles import VALUES, NibbleFormat
from gemm_dispatch.formats.rows import one_for_each_row

_GROUP, _E4M3, _LARGEST_SCALE, _NAN = 16, torch.float8_e4m3fn, 448, 0x7F
_LEAST_MAGNITUDE = 2.0**-100
_SCALES = Part("scales", (torch.uint8,), is_by_column=True)


class Nvfp4(NibbleFormat):
    """Published as ModelOpt's `weight`, `weight_scale` and `weight_scale_2`.

    A checkpoint has a global scale for each projection. With one for each row, gate and up can be
    joined in any order.
    """

    name = "nvfp4"
    parts = VALUES, _SCALES, Part("global_scales", (torch.float32,), is_grouped=False)
    group_sizes, is_rounded = (_GROUP,), False

    def numbers(self, nibbles: Tensor, dtype: torch.dtype) -> Tensor:
        return e2m1.decode(nibbles, dtype)

    def factors(self, scales: Tensor) -> Tensor:
        return scales.view(_E4M3).float()

    def as_scales(self, factors: Tensor, weights: torch.dtype) -> Tensor:
        # As bytes, since old versions of torch cannot allocate fp8 in their deterministic mode.
        scales = torch.empty_like(factors, dtype=torch.uint8)
        scales.view(_E4M3).copy_(factors.clamp(max=_LARGEST_SCALE))
        return scales

    def encode(self, weights: Tensor, group_size: int, block_rows: int) -> Parts:
        groups = grouped(weights.float(), _GROUP)
        largest = groups.abs().amax(dim=-1)
        of_rows = grouped(largest, 0).amax(dim=-1).clamp_(min=_LEAST_MAGNITUDE)
        global_scales = of_rows * (1 / (e2m1.LARGEST * _LARGEST_SCALE))
        wanted = (largest / (global_scales * e2m1.LARGEST)).nan_to_num_()
        scales = self.as_scales(wanted, weights.dtype)
        nibbles = e2m1.encode(groups, (self.factors(scales) * global_scales)[..., None])
        return self.pack(nibbles.flatten(-2)), scales, global_scales

    def decode(
        self, parts: Parts, k: int, group_size: int, block_rows: int, dtype: torch.dtype
    ) -> Tensor:
        (packs, scales, global_scales), wide = parts, torch.promote_types(dtype, torch.float32)
        groups = grouped(self.numbers(self.unpack(packs, k), wide), _GROUP)
        groups *= (self.factors(scales).to(wide) * global_scales)[..., None]
        return ungrouped(groups, k).to(dtype).contiguous()

    def published_dtypes(self, part: Part) -> tuple[torch.dtype, ...]:
        return (_E4M3,) if part is _SCALES else part.dtypes

    def read(
        self, parts: Parts, stated: tuple[int, ...] | None, group_size: int | None
    ) -> Published:
        values, scales = parts[0], parts[1].view(torch.uint8)
        *rows, k = *values.shape[:-1], 2 * values.shape[-1]
        require_shape("scales", scales, "[..., N, ceil(K / 16)]", (*rows, blocks(k, _GROUP)))
        # Kernels spend nothing on a scale that is NaN, so its row's global scale says so.
        has_nan = (scales & _NAN == _NAN).any(dim=-1, keepdim=True)
        global_scales = one_for_each_row("global_scales", parts[2], rows)
        parts = *self.repack(values, scales, k), global_scales.masked_fill(has_nan, torch.nan)
        return Published(parts, (*rows, k), _GROUP)
