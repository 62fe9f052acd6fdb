"""A layer's weights as a published checkpoint would hold them, for vLLM's loader to read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.formats.nibbles import NibbleFormat
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.quant.tensor import QuantizedTensor


def quantization_config(format: str, group_size: int) -> dict[str, Any]:
    """That of the checkpoint's `config.json`."""
    int4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group_size}
    fp4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": group_size}
    configs: dict[str, dict[str, Any]] = {
        "fp8_block": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        },
        "fp8": _by_row("float"),
        "int8": _by_row("int"),
        "int4": _compressed("pack-quantized", int4),
        "int4_zp": _compressed("pack-quantized", int4 | {"symmetric": False}),
        "mxfp4": {"quant_method": "mxfp4"},
        "nvfp4": _compressed("nvfp4-pack-quantized", fp4),
    }
    return configs[FORMATS[format].published_name]


def _by_row(kind: str) -> dict[str, Any]:
    byte = {"type": kind, "num_bits": 8}
    inputs = byte | {"strategy": "token", "dynamic": True}
    return _compressed(f"{kind}-quantized", byte | {"strategy": "channel"}, inputs)


def _compressed(
    format: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None
) -> dict[str, Any]:
    groups = {"experts": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def expert_tensors(w13: AnyTensor, w2: AnyTensor) -> Iterator[tuple[str, Tensor]]:
    """By their names under a layer's `experts`."""
    for expert in range(len(w2)):
        for suffix, both in published(w13[expert]).items():
            halves = both.chunk(2) if both.dim() == 2 else (both, both)
            for name, half in zip(("gate", "up"), halves, strict=True):
                yield f"{expert}.{name}_proj.{suffix}", half
        for suffix, down in published(w2[expert]).items():
            yield f"{expert}.down_proj.{suffix}", down


def published(w: AnyTensor) -> dict[str, Tensor]:
    """One matrix's tensors, by suffix."""
    if not isinstance(w, QuantizedTensor):
        return {"weight": w}
    if w.format == "fp8_block":
        return {"weight": w.values, "weight_scale_inv": w.scales}
    if not isinstance(format := FORMATS[w.format], NibbleFormat):
        return {"weight": w.values, "weight_scale": w.scales}
    pairs = _pairs(format.unpack(w.values, w.shape[1]))
    if format.published_name == "mxfp4":
        return {"weight": pairs, "weight_scale": w.scales}
    if w.format == "nvfp4":
        scales, inverse = w.scales.view(torch.float8_e4m3fn), 1 / w.extras[0][0]
        return {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": inverse}
    tensors = {"weight_packed": pairs.view(torch.int32), "weight_scale": w.scales}
    if w.format == "int4_zp":
        tensors["weight_zero_point"] = _pairs(w.extras[0].T).view(torch.int32).T
    return tensors


def share_global_scale(w: AnyTensor) -> None:
    """In place. A checkpoint has one for a whole matrix, where `nvfp4` has one for each row."""
    if isinstance(w, QuantizedTensor) and w.format == "nvfp4":
        w.extras[0].copy_(w.extras[0][..., :1, :].clone())


def _pairs(nibbles: Tensor) -> Tensor:
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous()
