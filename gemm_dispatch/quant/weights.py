"""Rounds weights to the nearest value of a format."""

from __future__ import annotations

from torch import Tensor

from gemm_dispatch.formats.slices import slices
from gemm_dispatch.quant import checks
from gemm_dispatch.quant.tensor import QuantizedTensor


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

    weights, blocking = weights.detach(), (group_size, spec.block_rows)
    dtypes = [part.dtypes[0] for part in spec.parts]
    dtypes[1] = spec.scales_dtype(weights.dtype)
    described = zip(spec.parts, spec.shapes(weights.shape, *blocking), dtypes, strict=True)
    values, *others = (part.new(shape, dtype, weights.device) for part, shape, dtype in described)
    for rows, blocks_of_rows in slices(weights.shape, weights.device, spec.block_rows):
        values[rows], *encoded = spec.encode(weights[rows], *blocking)
        for other, own in zip(others, encoded, strict=True):
            other[blocks_of_rows] = own
    return QuantizedTensor.of_parts(
        format, (values, *others), weights.shape[-1], weights.dtype, *blocking
    )
