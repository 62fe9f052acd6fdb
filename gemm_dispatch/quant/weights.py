"""Rounds weights to the nearest value of a format."""

from __future__ import annotations

from torch import Tensor

from gemm_dispatch.formats.slices import slices
from gemm_dispatch.quant import checks
from gemm_dispatch.quant.tensor import QuantizedTensor


def quantize(
    weights: Tensor, format: str, *, group_size: int | None = None, input_format: str | None = None
) -> QuantizedTensor:
    """`weights[..., N, K]` in a format, on their device.

    The formats are `bf12`, `fp8_block`, `fp8_block_ue8m0`, `fp8`, `int8`, `int4`, `int4_zp`,
    `mxfp4` and `nvfp4`. `group_size` is how many of a row share a scale in `int4` and `int4_zp`:
    32, 64, by default 128, or 0 for all. A NaN or an infinity makes every weight that shares its
    scale non-finite.

    With `input_format="fp8"`, `int4` and `mxfp4` become `int4_fp8` and `mxfp4_fp8`: the same
    weights, whose activations are quantised to `fp8`.
    """
    spec = checks.format_named(format, input_format)
    group_size = checks.group_size_for(spec, group_size)
    checks.require_tensor("weights", weights, checks.FLOAT_DTYPES)
    checks.require_matrices("weights", weights)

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
        spec.name, (values, *others), weights.shape[-1], weights.dtype, *blocking
    )
