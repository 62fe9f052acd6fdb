"""Which of our formats an SGLang method loads."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.runtime_context import get_server_args
from torch import Tensor

from gemm_dispatch.integrations.engines import schemes
from gemm_dispatch.integrations.engines.schemes import Scheme, Unsupported


def scheme_of(layer: Any) -> Scheme:
    """Some methods leave all their work to the layer's `scheme`."""
    method = layer.quant_method
    is_delegated = type(method).__name__ in _DELEGATING
    return schemes.read(layer.scheme if is_delegated else method, _READERS, "sglang")


def _fp8(method: Any) -> Scheme:
    config = method.quant_config
    if not config.is_checkpoint_fp8_serialized:
        raise Unsupported("we do not quantise on load")
    if method.is_fp4_expert:
        if method.dequant_fp4_to_fp8:
            raise Unsupported("SGLANG_DSV4_FP4_DEQUANT asks for FP8")
        weights = schemes.mxfp4(is_deepseeks=True).weights
        return Scheme(weights, ("weight", "weight_scale_inv"), _from_powers)
    model = get_server_args().get_model_config().hf_config
    return schemes.fp8(method.weight_block_size, config.activation_scheme, model)


def _from_powers(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """SGLang has widened the checkpoint's e8m0 to fp32."""
    return values.view(torch.uint8), scales.to(torch.float8_e8m0fnu)


def _compressed_int4(scheme: Any) -> Scheme:
    if not scheme.sym:
        raise Unsupported("SGLang does not read compressed-tensors' zero points as published")
    fields = "num_bits", "strategy", "group_size", "actorder"
    return schemes.compressed({name: getattr(scheme, name) for name in fields}, None, True)


def _nvfp4(method: Any) -> Scheme:
    config = method.quant_config
    if not config.is_checkpoint_nvfp4_serialized or getattr(config, "is_nvfp4_online", False):
        raise Unsupported("we do not quantise on load")
    return schemes.modelopt("NVFP4_AWQ" if config.is_awq else "NVFP4", config.group_size)


_INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
_DELEGATING = "CompressedTensorsFusedMoEMethod", "GPTQMarlinMoEMethod", "AWQMoEMethod"
_READERS: schemes.Readers = {
    "UnquantizedFusedMoEMethod": lambda method: schemes.PLAIN,
    "Fp8MoEMethod": _fp8,
    "W8A8Int8MoEMethod": lambda method: schemes.compressed(_INT8, {"dynamic": True}),
    "Mxfp4MoEMethod": lambda method: schemes.mxfp4(),
    "ModelOptFp8MoEMethod": lambda method: schemes.modelopt("FP8"),
    "ModelOptNvFp4FusedMoEMethod": _nvfp4,
    "MoeWNA16Method": lambda method: schemes.wna16(method.quant_config),
    "CompressedTensorsW8A8Fp8MoE": lambda scheme: schemes.compressed(
        scheme.weight_quant, scheme.input_quant
    ),
    "CompressedTensorsWNA16MoE": _compressed_int4,
    "CompressedTensorsWNA16TritonMoE": _compressed_int4,
    "GPTQMarlinMoEScheme": lambda scheme: schemes.gptq(scheme.quant_config),
    "AWQMoEScheme": lambda scheme: schemes.awq(scheme.quant_config),
}
