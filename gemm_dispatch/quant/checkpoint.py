"""Turns tensors as they are published into the values and scales that kernels read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.quant import checks, codec
from gemm_dispatch.quant.slices import slices
from gemm_dispatch.torch_versions import E8M0_DTYPES

_NIBBLES_PER_WORD = 8


class Weights(NamedTuple):
    values: Tensor
    scales: Tensor
    shape: tuple[int, ...]
    group_size: int


def read(
    format: str,
    values: Tensor,
    scales: Tensor,
    weight_shape: Tensor | Sequence[int] | None,
    group_size: int | None,
) -> Weights:
    spec = checks.format_named(format)
    checks.require_group_size(spec, group_size)
    values_dtype = torch.int32 if format == "int4" else spec.values_dtype
    scales_dtypes = spec.scales_dtypes + (E8M0_DTYPES if torch.uint8 in spec.scales_dtypes else ())
    checks.require_tensor(f"{format} values", values, (values_dtype,))
    checks.require_tensor(f"{format} scales", scales, scales_dtypes)
    checks.require_matrices("values", values)
    if scales.device != values.device:
        raise ValueError(f"scales must be on values' device {values.device}, got {scales.device}")

    values, scales, stated = values.detach(), as_read(scales.detach()), _sizes(weight_shape)
    if format == "fp8_block":
        weights = _read_fp8(values, scales)
    elif format == "int8":
        weights = _read_int8(values, scales)
    elif format == "int4":
        weights = _read_int4(values, scales, stated, group_size)
    else:
        weights = _read_mxfp4(values, scales)
    if stated not in (None, weights.shape, weights.shape[-2:]):
        raise ValueError(
            f"weight_shape must be [N, K] = {list(weights.shape[-2:])}, got {list(stated or ())}"
        )
    return weights


def as_read(scales: Tensor) -> Tensor:
    """The same memory in a dtype that kernels take: e8m0, which old torch lacks, as bytes."""
    return scales.view(torch.uint8) if scales.dtype in E8M0_DTYPES else scales


def _read_fp8(values: Tensor, scales: Tensor) -> Weights:
    *leading, n, k = values.shape
    block_rows, (group_size,) = FORMATS["fp8_block"].block_rows, FORMATS["fp8_block"].group_sizes
    expected = (*leading, blocks(n, block_rows), blocks(k, group_size))
    _require_scales(scales, "[..., ceil(N / 128), ceil(K / 128)]", expected)
    return Weights(values, scales, tuple(values.shape), group_size)


def _read_int8(values: Tensor, scales: Tensor) -> Weights:
    rows = values.shape[:-1]
    _require_scales(scales, "[..., N] or [..., N, 1]", rows, (*rows, 1))
    return Weights(values, scales.view(*rows, 1), tuple(values.shape), 0)


def _read_int4(
    words: Tensor, scales: Tensor, stated: tuple[int, ...] | None, group_size: int | None
) -> Weights:
    *rows, k = *words.shape[:-1], _NIBBLES_PER_WORD * words.shape[-1]
    if stated and blocks(stated[-1], _NIBBLES_PER_WORD) == words.shape[-1]:
        k = stated[-1]
    sizes = [group_size] if group_size else FORMATS["int4"].group_sizes
    shapes = {size: (*rows, blocks(k, size)) for size in sizes}
    dims = f"[..., N, ceil(K / {checks.one_of([str(size) for size in sizes])})]"
    _require_scales(scales, dims, *shapes.values())

    size, groups = next(size for size in sizes if shapes[size] == scales.shape), scales.shape[-1]
    if not group_size and groups > 1 and k % groups == 0 and k // groups != size:
        raise ValueError(
            f"{groups} scales for K = {k} could be for groups of {size}, the last one short, or "
            f"of {k // groups}, which int4 cannot take; if the former, pass group_size={size}"
        )
    packs = _repack(words, k, codec.INT4_ZERO)
    return Weights(packs, codec.copy_nibble_scales(scales), (*rows, k), size)


def _read_mxfp4(values: Tensor, scales: Tensor) -> Weights:
    (group_size,) = FORMATS["mxfp4"].group_sizes
    is_one_matrix_of_blocks = (values.dim(), scales.dim(), values.shape[-1]) == (3, 2, 16)
    if values.dim() > 3 or is_one_matrix_of_blocks:
        if values.shape[-1] != codec.PACK_BYTES:
            raise ValueError(
                f"values must have shape [..., N, K / 32, 16], got {list(values.shape)}"
            )
        values = values.flatten(-2)
    *rows, k = *values.shape[:-1], 2 * values.shape[-1]
    _require_scales(scales, "[..., N, ceil(K / 32)]", (*rows, blocks(k, group_size)))
    return Weights(_repack(values, k, 0), codec.copy_nibble_scales(scales), (*rows, k), group_size)


def _repack(values: Tensor, k: int, padding: int) -> Tensor:
    """Rows whose nibbles run in order of k, from each element's lowest, as rows of packs."""
    rows = values.shape[:-1]
    packs = values.new_empty((*rows, codec.packed_size(k)), dtype=torch.uint8)
    for index, _ in slices((*rows, k), values.device) if k else ():
        pairs = values[index].contiguous()[..., None].view(torch.uint8).flatten(-2)
        nibbles = torch.stack((pairs & 0xF, pairs >> 4), dim=-1).flatten(-2)
        packs[index] = codec.pack_nibbles(nibbles[..., :k], padding)
    return packs


def _sizes(weight_shape: Tensor | Sequence[int] | None) -> tuple[int, ...] | None:
    sizes = weight_shape.tolist() if isinstance(weight_shape, Tensor) else weight_shape
    if sizes is None:
        return None
    if not isinstance(sizes, Sequence) or not all(type(size) is int for size in sizes):
        raise TypeError(f"weight_shape must be the integers [N, K], got {sizes!r}")
    return tuple(sizes)


def _require_scales(scales: Tensor, dims: str, *shapes: tuple[int, ...]) -> None:
    if scales.shape not in shapes:
        expected = checks.one_of([str(list(shape)) for shape in dict.fromkeys(shapes)])
        raise ValueError(f"scales must have shape {dims} = {expected}, got {list(scales.shape)}")
