"""Reads and writes the bytes of each format with torch ops. csrc/quant/formats.h defines them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.problem import VECTOR_BYTES, Scaled

PACK, PACK_BYTES = 32, 16
INT4_ZERO = 8
"""The nibble that stands for 0."""

_LARGEST_VALUE = {"fp8_block": 448, "int8": 127}
_LEAST_MAGNITUDE = 2.0**-100


def quantize_rows(x: Tensor, format: str) -> Scaled:
    """Activations `[..., K]` in an 8-bit format, contiguous, with the bits the kernels give."""
    return quantize_bytes(x, format, block_rows=1)


def quantize_bytes(x: Tensor, format: str, block_rows: int) -> Scaled:
    """`x` in an 8-bit format, in which each block's largest magnitude becomes the largest value."""
    limit, (group_size,) = _LARGEST_VALUE[format], FORMATS[format].group_sizes
    groups = grouped(x.detach(), group_size)
    largest = groups.abs().amax(dim=-1).float()
    if block_rows > 1:
        largest = grouped(largest.mT, block_rows).amax(dim=-1).mT
    # No division, which torch rounds differently on each device.
    scales = largest.clamp(min=_LEAST_MAGNITUDE) * (1 / limit)
    values = groups.float() * _for_each_row(scales.reciprocal(), x, block_rows)
    values.clamp_(-limit, limit)
    if format == "int8":
        values.round_().nan_to_num_()  # the scale keeps the NaN
    # As bytes, since old versions of torch cannot allocate fp8 in their deterministic mode.
    narrow = x.new_empty(x.shape, dtype=torch.uint8).view(FORMATS[format].values_dtype)
    return Scaled(narrow.copy_(_ungrouped(values, x.shape[-1])), scales.contiguous())


def raw_values(format: str, values: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    """The values before their scales, as `[..., N, k]`. Exact in every float dtype."""
    if FORMATS[format].bits == 8:
        return values.to(dtype)
    nibbles = unpack_nibbles(values, k)
    if format == "int4":
        return (nibbles.view(torch.int8) - INT4_ZERO).to(dtype)
    # With its sign on top and its exponent at the foot of an fp16's, only the bias is wrong.
    bits = (nibbles.to(torch.int16) << 12 >> 3) & ~0x71FF
    return bits.view(torch.float16).to(dtype) * 2**14


def dequantize(
    format: str,
    values: Tensor,
    scales: Tensor,
    k: int,
    group_size: int,
    block_rows: int,
    dtype: torch.dtype,
) -> Tensor:
    """Values times scales, contiguous. 4-bit formats multiply in `dtype`, as the kernels do."""
    working = dtype if FORMATS[format].bits == 4 else torch.promote_types(dtype, torch.float32)
    if scales.dtype == torch.uint8:
        scales = from_e8m0(scales) if FORMATS[format].bits == 4 else _exactly_from_e8m0(scales)
    groups = grouped(raw_values(format, values, k, working), group_size)
    groups *= _for_each_row(scales.to(working), values, block_rows)
    return _ungrouped(groups, k).to(dtype).contiguous()


def from_e8m0(scales: Tensor) -> Tensor:
    """As 4-bit kernels read them: the least, 2^-127, comes out as 0, and NaN as infinity."""
    return (scales.to(torch.int32) << 23).view(torch.float32)


def pack_nibbles(nibbles: Tensor, padding: int = 0) -> Tensor:
    """uint8 `[..., K]`, each below 16, as whole packs: `[..., 16 * ceil(K / 32)]`."""
    # A pack holds k = 8 * j + 2 * t + i as nibble 8 * t + 4 * i + j.
    ordered = torch.unflatten(grouped(nibbles, PACK, padding), -1, (4, 8)).mT
    return (ordered[..., 0::2] | ordered[..., 1::2] << 4).flatten(-3).contiguous()


def unpack_nibbles(packs: Tensor, k: int) -> Tensor:
    """The first `k` nibbles of each row of packs, a byte each."""
    pairs = packs.unflatten(-1, (packs.shape[-1] // PACK_BYTES, 8, 2)).mT
    return torch.stack((pairs & 0xF, pairs >> 4), dim=-2).flatten(-4)[..., :k]


def packed_size(k: int) -> int:
    return PACK_BYTES * blocks(k, PACK)


def new_nibble_scales(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Scales `[..., N, groups]` as TMA fetches them: N contiguous, in whole 16-byte vectors."""
    *leading, n, groups = shape
    per_vector = VECTOR_BYTES // dtype.itemsize
    pitch = per_vector * blocks(n, per_vector)
    return torch.zeros((*leading, groups, pitch), dtype=dtype, device=device)[..., :n].mT


def as_nibble_scales(scales: Tensor) -> Tensor:
    """`scales` in that layout, copied only if they are not in it."""
    *leading, along_n, pitch = scales.stride()
    steps = (*leading, pitch, int(scales.storage_offset()))
    if along_n == 1 and all(step * scales.element_size() % VECTOR_BYTES == 0 for step in steps):
        return scales
    return copy_nibble_scales(scales)


def copy_nibble_scales(scales: Tensor) -> Tensor:
    return new_nibble_scales(scales.shape, scales.dtype, scales.device).copy_(scales)


def grouped(x: Tensor, group_size: int, padding: int = 0) -> Tensor:
    """`[..., K]` as `[..., groups, group_size]`, the last one padded. A size of 0 takes all K."""
    k = x.shape[-1]
    groups, size = blocks(k, group_size), group_size or max(k, 1)
    if groups * size != k:
        x = pad(x, (0, groups * size - k), value=padding)
    return torch.unflatten(x, -1, (groups, size))


def _exactly_from_e8m0(scales: Tensor) -> Tensor:
    powers = from_e8m0(scales).masked_fill_(scales == 0, 2.0**-127)
    return powers.masked_fill_(scales == 255, torch.nan)


def _ungrouped(groups: Tensor, k: int) -> Tensor:
    return groups.flatten(-2)[..., :k]


def _for_each_row(scales: Tensor, values: Tensor, block_rows: int) -> Tensor:
    """Scales that broadcast over the grouped values."""
    if block_rows > 1:
        scales = scales.repeat_interleave(block_rows, dim=-2)[..., : values.shape[-2], :]
    return scales[..., None]
