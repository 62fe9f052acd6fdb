"""Reads the weights of transformers' `FP8Experts` where they lie."""

from __future__ import annotations

from typing import Any

import torch

from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.integrations.transformers.layer import projection_names
from gemm_dispatch.quant.checkpoint import fp32_scales
from gemm_dispatch.quant.tensor import QuantizedTensor

_FORMAT = FORMATS["fp8_block"]
_BLOCK_ROWS, _GROUP_SIZE = _BLOCK = _FORMAT.block_rows, _FORMAT.group_sizes[0]


def fp8_weights(experts: Any, dtype: torch.dtype) -> tuple[QuantizedTensor, QuantizedTensor]:
    if experts.activation_scheme != "dynamic":
        raise _refusal("activation_scheme='dynamic'", repr(experts.activation_scheme))
    if tuple(experts.block_size or ()) != _BLOCK:
        raise _refusal(f"weight_block_size={_BLOCK}", experts.block_size)
    first, second = projection_names(experts)
    w13, w2 = _projection(experts, first, dtype), _projection(experts, second, dtype)
    # Gate and up are published with blocks of their own, and then joined.
    if experts.has_gate and (width := w2.values.shape[2]) % _BLOCK_ROWS:
        raise _refusal(f"an intermediate size that is a multiple of {_BLOCK_ROWS}", width)
    return w13, w2


def _projection(experts: Any, name: str, dtype: torch.dtype) -> QuantizedTensor:
    values, scales = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
    if values.dtype != _FORMAT.values_dtype:
        raise _refusal(f"{name} in {_FORMAT.values_dtype}", values.dtype)
    (count, n, k), shape = values.shape, scales.shape
    if shape != (expected := (count, blocks(n, _BLOCK_ROWS), blocks(k, _GROUP_SIZE))):
        raise _refusal(f"{name}_scale_inv of shape {list(expected)}", list(shape))
    if scales.dtype != torch.float32:
        scales = fp32_scales(scales)
    return QuantizedTensor(
        _FORMAT.name, values, scales, values.shape, dtype, _GROUP_SIZE, _BLOCK_ROWS
    )


def _refusal(expected: str, got: object) -> ValueError:
    return ValueError(
        f"gemm_dispatch takes FP8 experts with {expected}, got {got}; "
        "choose another experts_implementation for this model"
    )
