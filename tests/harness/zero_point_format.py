"""A whole format of three parts, which the package does not have."""

import torch

from gemm_dispatch.formats import Format, Part
from gemm_dispatch.formats.groups import grouped, ungrouped


class Uint8WithZeros(Format):
    name, bits, group_sizes = "uint8_zeros", 8, (32,)
    parts = (
        Part("values", (torch.uint8,)),
        Part("scales", (torch.float32,)),
        Part("zeros", (torch.uint8,)),
    )

    def encode(self, weights, group_size, block_rows):
        groups = grouped(weights.float(), group_size)
        least, most = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        scales = ((most - least) / 255).clamp(min=1e-30)
        zeros = (-least / scales).round()
        values = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 255)
        return ungrouped(values, weights.shape[-1]), scales, zeros

    def decode(self, parts, k, group_size, block_rows, dtype):
        values, scales, zeros = parts
        groups = (grouped(values.float(), group_size) - zeros[..., None]) * scales[..., None]
        return ungrouped(groups, k).to(dtype).contiguous()
