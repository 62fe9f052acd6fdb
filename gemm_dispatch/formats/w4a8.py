"""`int4_fp8` and `mxfp4_fp8`: the weights of `int4` and `mxfp4`, for activations in `fp8`."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.formats.groups import grouped
from gemm_dispatch.formats.int4 import Int4
from gemm_dispatch.formats.mxfp4 import Mxfp4
from gemm_dispatch.formats.nibbles import PACK, PACK_BYTES, NibbleFormat, nibbles_of


class _ForFp8(NibbleFormat):
    """Its nibbles lie in the order of the 8-bit tensor cores, and a scale multiplies their sum."""

    input_format, is_rounded = "fp8", False

    def pack(self, nibbles: Tensor) -> Tensor:
        # A pack holds k = 16 * h + 4 * t + i as nibble 8 * t + 4 * h + i.
        fours = torch.unflatten(grouped(nibbles, PACK, self.zero_byte & 0xF), -1, (2, 4, 4))
        ordered = fours.transpose(-3, -2)
        return (ordered[..., 0::2] | ordered[..., 1::2] << 4).flatten(-4).contiguous()

    def unpack(self, packs: Tensor, k: int) -> Tensor:
        fours = packs.unflatten(-1, (packs.shape[-1] // PACK_BYTES, 4, 2, 2))
        return nibbles_of(fours.transpose(-3, -2).flatten(-4))[..., :k]


class Int4Fp8(_ForFp8, Int4):
    name, variant_of = "int4_fp8", Int4.name


class Mxfp4Fp8(_ForFp8, Mxfp4):
    name, variant_of = "mxfp4_fp8", Mxfp4.name
