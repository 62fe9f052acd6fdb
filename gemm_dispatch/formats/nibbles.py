"""What the 4-bit formats share. csrc/quant/formats.h defines the order of their nibbles."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from gemm_dispatch.formats.format import Format, Part, Parts
from gemm_dispatch.formats.groups import blocks, grouped, ungrouped
from gemm_dispatch.formats.slices import slices

PACK, PACK_BYTES = 32, 16
VALUES = Part("values", (torch.uint8,))


class NibbleFormat(Format):
    """A weight is its value times its scale, each of the three rounded as the kernels round it."""

    bits, is_packed, is_rounded = 4, True, True

    @abstractmethod
    def numbers(self, nibbles: Tensor, dtype: torch.dtype) -> Tensor:
        """Before their scales. Exact in every float dtype."""

    def factors(self, scales: Tensor) -> Tensor:
        return scales

    def stored_size(self, k: int) -> int:
        return PACK_BYTES * blocks(k, PACK)

    def decode(
        self, parts: Parts, k: int, group_size: int, block_rows: int, dtype: torch.dtype
    ) -> Tensor:
        groups = grouped(self.numbers(self.unpack(parts[0], k), dtype), group_size)
        groups *= self.factors(parts[1]).to(dtype)[..., None]
        return ungrouped(groups, k).contiguous()

    def pack(self, nibbles: Tensor) -> Tensor:
        """uint8 `[..., K]`, each below 16, as whole packs: `[..., 16 * ceil(K / 32)]`."""
        # A pack holds k = 8 * j + 2 * t + i as nibble 8 * t + 4 * i + j.
        ordered = torch.unflatten(grouped(nibbles, PACK, self.zero_byte & 0xF), -1, (4, 8)).mT
        return (ordered[..., 0::2] | ordered[..., 1::2] << 4).flatten(-3).contiguous()

    def unpack(self, packs: Tensor, k: int) -> Tensor:
        """The first `k` nibbles of each row of packs, a byte each."""
        pairs = packs.unflatten(-1, (packs.shape[-1] // PACK_BYTES, 8, 2)).mT
        return torch.stack((pairs & 0xF, pairs >> 4), dim=-2).flatten(-4)[..., :k]

    def repack(self, values: Tensor, scales: Tensor, k: int) -> Parts:
        """Copies of both. The nibbles of `values` run in order of k, from each element's lowest."""
        rows = values.shape[:-1]
        packs = values.new_empty((*rows, self.stored_size(k)), dtype=torch.uint8)
        for index, _ in slices((*rows, k), values.device) if k else ():
            packs[index] = self.pack(nibbles_of(values[index])[..., :k])
        return packs, self.parts[1].copied(scales)


def nibbles_of(words: Tensor) -> Tensor:
    """`[..., n]` integers as a byte for each of their nibbles, in order from each one's lowest."""
    pairs = words.contiguous()[..., None].view(torch.uint8).flatten(-2)
    return torch.stack((pairs & 0xF, pairs >> 4), dim=-1).flatten(-2)


def half_dtype(weights: torch.dtype) -> torch.dtype:
    return torch.float16 if weights == torch.float16 else torch.bfloat16
