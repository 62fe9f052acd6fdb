"""Checks tensors as they are published, and has their format read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gemm_dispatch.formats import e8m0
from gemm_dispatch.formats.format import Published
from gemm_dispatch.quant import checks, transposed
from gemm_dispatch.torch_versions import E8M0_DTYPES


def read(
    format: str,
    given: Mapping[str, Tensor],
    weight_shape: Tensor | Sequence[int] | None,
    group_size: int | None,
    layout: str | None,
) -> Published:
    spec = checks.format_named(format)
    if group_size is not None:  # otherwise the scales' shape tells
        group_size = checks.group_size_for(spec, group_size)
    if given.keys() != {part.name for part in spec.parts}:
        raise TypeError(
            f"{format} has {', '.join(part.name for part in spec.parts)}, got {', '.join(given)}"
        )
    values = given["values"]
    for part in spec.parts:
        tensor, dtypes = given[part.name], spec.published_dtypes(part)
        takes_e8m0 = part.name == "scales" and torch.uint8 in dtypes
        checks.require_tensor(f"{format} {part.name}", tensor, dtypes + E8M0_DTYPES * takes_e8m0)
        if tensor.device != values.device:
            raise ValueError(
                f"{part.name} must be on values' device {values.device}, got {tensor.device}"
            )
    checks.require_matrices("values", values)

    unpadded = stated = _sizes(weight_shape)
    if layout is not None:
        given = transposed.by_row(spec.published_name, layout, given)
        if layout == "awq":  # it packs along N, so its K is exact
            unpadded = given["values"].shape[-2], values.shape[-2]
    weights = spec.read(
        [e8m0.as_bytes(given[part.name].detach()) for part in spec.parts], unpadded, group_size
    )
    if stated not in (None, weights.shape, weights.shape[-2:]):
        raise ValueError(
            f"weight_shape must be [N, K] = {list(weights.shape[-2:])}, got {list(stated or ())}"
        )
    return weights


def _sizes(weight_shape: Tensor | Sequence[int] | None) -> tuple[int, ...] | None:
    if weight_shape is None:
        return None
    sizes: object = weight_shape
    if isinstance(sizes, Tensor) and sizes.dim() == 1 and not (sizes.is_meta or sizes.is_sparse):
        sizes = sizes.tolist()
    if not isinstance(sizes, Sequence) or not all(type(size) is int for size in sizes):
        raise TypeError(f"weight_shape must be the integers [N, K], got {sizes!r:.80}")
    if any(size < 0 for size in sizes):
        raise ValueError(f"weight_shape must have no negative size, got {sizes!r:.80}")
    return tuple(sizes)
