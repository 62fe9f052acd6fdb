"""Reads the weights of transformers' `FP8Experts` where they lie."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.formats import FORMATS, blocks, e8m0
from gemm_dispatch.integrations.transformers.layer import GateAndUp, projection_names
from gemm_dispatch.quant.tensor import QuantizedTensor

_FORMAT = FORMATS["fp8_block"]
_BLOCK_ROWS, _GROUP_SIZE = _BLOCK = _FORMAT.block_rows, _FORMAT.group_sizes[0]


def fp8_weights(
    experts: Any, dtype: torch.dtype
) -> tuple[QuantizedTensor | GateAndUp, QuantizedTensor]:
    first, second = projection_names(experts)
    if experts.down_proj.dtype == torch.int8:
        raise ValueError(
            f"transformers' FP4 experts must be repacked: use {__package__}.load_model"
        )
    if experts.block_size is None:
        return _by_tensor(experts, first, dtype), _by_tensor(experts, second, dtype)
    if tuple(experts.block_size) != _BLOCK:
        raise _refusal(f"weight_block_size={_BLOCK} or None", experts.block_size)
    w2 = _projection(second, *_stored(experts, second), dtype)
    values, scales = _stored(experts, first)
    width = w2.values.shape[2]
    # Gate and up are published with blocks of their own, and transformers joins them unpadded.
    # `join_experts` would copy the layer, on every call or for good, so each is read where it lies.
    if (
        experts.has_gate
        and width % _BLOCK_ROWS
        and scales.shape[1] == 2 * blocks(width, _BLOCK_ROWS)
    ):
        middle = scales.shape[1] // 2
        gate = _projection(first, values[:, :width], scales[:, :middle], dtype)
        up = _projection(first, values[:, width:], scales[:, middle:], dtype)
        return (gate, up), w2
    return _projection(first, values, scales, dtype), w2


def _stored(experts: Any, name: str) -> tuple[Tensor, Tensor]:
    return getattr(experts, name), e8m0.as_bytes(getattr(experts, f"{name}_scale_inv"))


def _by_tensor(experts: Any, name: str, dtype: torch.dtype) -> QuantizedTensor:
    """Each expert has one scale, or one each for gate and up."""
    values, scales = _stored(experts, name)
    _require_fp8(name, values)
    scales = scales.view(len(values), -1, 1)
    if scales.shape[1] > 2 or not scales.is_floating_point():
        raise _refusal(f"one float {name}_scale_inv for each projection", list(scales.shape))
    of_rows = scales.repeat_interleave(values.shape[1] // scales.shape[1], dim=1)
    return QuantizedTensor("fp8", values, of_rows, values.shape, dtype, 0, 1)


def _projection(name: str, values: Tensor, scales: Tensor, dtype: torch.dtype) -> QuantizedTensor:
    _require_fp8(name, values)
    (count, n, k), shape = values.shape, scales.shape
    if shape != (expected := (count, blocks(n, _BLOCK_ROWS), blocks(k, _GROUP_SIZE))):
        raise _refusal(f"{name}_scale_inv of shape {list(expected)}", list(shape))
    format = "fp8_block_ue8m0" if scales.dtype == torch.uint8 else _FORMAT.name
    return QuantizedTensor(format, values, scales, values.shape, dtype, _GROUP_SIZE, _BLOCK_ROWS)


def _require_fp8(name: str, values: Tensor) -> None:
    if values.dtype != _FORMAT.values_dtype:
        raise _refusal(f"{name} in {_FORMAT.values_dtype}", values.dtype)


def _refusal(expected: str, got: object) -> ValueError:
    return ValueError(
        f"gemm_dispatch takes FP8 experts with {expected}, got {got}; "
        "choose another experts_implementation for this model"
    )
