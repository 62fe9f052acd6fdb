"""Rounds weights to the nearest value of a format."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gemm_dispatch.formats import Format, blocks
from gemm_dispatch.problem import Scaled
from gemm_dispatch.quant import checks, codec
from gemm_dispatch.quant.slices import slices
from gemm_dispatch.quant.tensor import QuantizedTensor

_FP32_EXPONENT, _FP32_BIAS = 0x7F800000, 127
_E8M0_NAN = 255


def quantize(weights: Tensor, format: str, *, group_size: int | None = None) -> QuantizedTensor:
    """`weights[..., N, K]` as `"fp8_block"`, `"int8"`, `"int4"` or `"mxfp4"`, on their device.

    `group_size` is how many of a row share an `int4` scale: 32, 64 or by default 128. A NaN or an
    infinity makes every weight that shares its scale non-finite.
    """
    spec = checks.format_named(format)
    checks.require_group_size(spec, group_size)
    checks.require_tensor("weights", weights, checks.FLOAT_DTYPES)
    checks.require_matrices("weights", weights)
    group_size = group_size or spec.group_sizes[0]

    weights = weights.detach()
    values, scales = _allocate(weights, spec, group_size)
    for rows, blocks_of_rows in slices(weights.shape, weights.device, spec.block_rows):
        part = weights[rows]
        if spec.bits == 8:
            rounded = codec.quantize_bytes(part, format, spec.block_rows)
        else:
            rounded = (_to_int4 if format == "int4" else _to_mxfp4)(part, group_size)
        assert rounded.scales is not None
        values[rows], scales[blocks_of_rows] = rounded.values, rounded.scales
    return QuantizedTensor(
        format, values, scales, weights.shape, weights.dtype, group_size, spec.block_rows
    )


def _allocate(weights: Tensor, format: Format, group_size: int) -> tuple[Tensor, Tensor]:
    *leading, n, k = weights.shape
    scales_shape = (*leading, blocks(n, format.block_rows), blocks(k, group_size))
    if format.bits == 8:
        values = weights.new_empty(weights.shape, dtype=format.values_dtype)
        return values, weights.new_empty(scales_shape, dtype=torch.float32)
    values = weights.new_empty((*leading, n, codec.packed_size(k)), dtype=format.values_dtype)
    dtype = _half_dtype(weights) if format.name == "int4" else torch.uint8
    return values, codec.new_nibble_scales(scales_shape, dtype, weights.device)


def _to_int4(weights: Tensor, group_size: int) -> Scaled:
    groups, half = codec.grouped(weights.float(), group_size), torch.finfo(_half_dtype(weights))
    # In fp64, so that every device rounds the quotient alike.
    least_scales = (groups.abs().amax(dim=-1).double() * (1 / 7.5)).float()
    # Rounded up to 5 significant bits, a scale times a value of 3 is exact even in bf16.
    binades = (least_scales.view(torch.int32) & _FP32_EXPONENT).view(torch.float32)
    steps = (binades / 16).clamp_(min=half.smallest_normal * half.eps)
    scales = (least_scales / steps).ceil_() * steps
    values = (groups / scales[..., None]).nan_to_num_().round_().clamp_(-8, 7)
    nibbles = values.add_(codec.INT4_ZERO).to(torch.uint8).flatten(-2)[..., : weights.shape[-1]]
    return Scaled(codec.pack_nibbles(nibbles, codec.INT4_ZERO), scales)


def _to_mxfp4(weights: Tensor, group_size: int) -> Scaled:
    groups = codec.grouped(weights.float(), group_size)
    scales = _e8m0_scales(groups.abs().amax(dim=-1), _half_dtype(weights))
    sizes = groups.abs().div_(codec.from_e8m0(scales)[..., None]).nan_to_num_()
    # e2m1 counts in halves up to 2, in ones up to 4, and in twos up to 6.
    codes = torch.minimum((sizes * 2).round_(), sizes.round().add_(2))
    codes = torch.minimum(codes, sizes.mul_(0.5).round_().add_(4)).clamp_(max=7)
    nibbles = codes.to(torch.uint8) | groups.signbit().to(torch.uint8) << 3
    return Scaled(codec.pack_nibbles(nibbles.flatten(-2)), scales)


def _e8m0_scales(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """The least powers of two that bring `largest` to 7 or less.

    Clipping 7 to 6 costs no more than rounding 5 does. Every value times its scale fits `dtype`.
    """
    # Adding just under a quarter carries into the exponent from any mantissa over 1.75.
    exponents = (largest.nan_to_num().view(torch.int32) + (2**21 - 1) >> 23) - 2
    half = torch.finfo(dtype)
    least = max(_FP32_BIAS + math.frexp(half.smallest_normal * half.eps)[1], 1)
    greatest = _FP32_BIAS + math.frexp(half.max)[1] - 3
    exponents.clamp_(least, greatest).masked_fill_(~largest.isfinite(), _E8M0_NAN)
    return exponents.to(torch.uint8)


def _half_dtype(weights: Tensor) -> torch.dtype:
    return torch.float16 if weights.dtype == torch.float16 else torch.bfloat16
