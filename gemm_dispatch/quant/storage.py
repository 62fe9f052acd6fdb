"""Quantised weights as ordinary parameters, for a host library's modules to hold.

They are contiguous, and integers wherever a cast would spoil them, so whatever moves or stores
tensors needs to know nothing of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.problem import VECTOR_BYTES
from gemm_dispatch.quant.tensor import QuantizedTensor

WORD = torch.int32


class Layout(NamedTuple):
    """What a projection's tensors do not say of themselves."""

    format: str
    group_size: int
    n: int
    k: int


def as_stored(format: str, parts: Sequence[Tensor]) -> list[Tensor]:
    """The parameters for parts from `quantize`."""
    stored = [_padded(parts[0].view(torch.uint8), WORD.itemsize).view(WORD)]
    for part, tensor in zip(FORMATS[format].parts[1:], parts[1:], strict=True):
        if part.is_by_column:
            stored.append(_padded(tensor.mT, VECTOR_BYTES // tensor.element_size()))
        else:
            stored.append(
                tensor.contiguous().view(WORD if tensor.dtype == torch.float32 else tensor.dtype)
            )
    return stored


def viewed(stored: Sequence[Tensor], layout: Layout, dtype: torch.dtype) -> QuantizedTensor:
    """The weights that those parameters hold, without a copy."""
    format = FORMATS[layout.format]
    parts = [_unpadded(stored[0].view(format.values_dtype), format.stored_size(layout.k))]
    for part, tensor in zip(format.parts[1:], stored[1:], strict=True):
        if part.is_by_column:
            parts.append(_unpadded(tensor, layout.n).mT)
        else:
            parts.append(tensor.view(part.dtypes[0]) if tensor.dtype == WORD else tensor)
    return QuantizedTensor.of_parts(
        format.name, parts, layout.k, dtype, layout.group_size, format.block_rows
    )


def _padded(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return (pad(tensor, (0, missing)) if missing else tensor).contiguous()


def _unpadded(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else tensor[..., :size]
