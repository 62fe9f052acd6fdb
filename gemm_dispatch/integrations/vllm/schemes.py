"""Which of our formats a vLLM method loads, and under what names."""

from __future__ import annotations

from typing import Any

from vllm.config import get_current_vllm_config

from gemm_dispatch.integrations.engines import schemes
from gemm_dispatch.integrations.engines.schemes import Scheme, Unsupported


def scheme_of(method: Any) -> Scheme:
    return schemes.read(method, _READERS, "vllm")


def _fp8(method: Any) -> Scheme:
    # vLLM may cut a checkpoint's blocks smaller, to fit the shards.
    block = getattr(method, "moe_block_shape", method.weight_block_size)
    model = get_current_vllm_config().model_config.model_arch_config
    return schemes.fp8(block, method.quant_config.activation_scheme, model)


def _compressed(method: Any) -> Scheme:
    return schemes.compressed(method.weight_quant, method.input_quant)


def _compressed_int4(method: Any) -> Scheme:
    is_transposed = getattr(method, "is_transposed", True)
    return schemes.compressed(method.weight_quant, method.input_quant, is_transposed)


def _compressed_nvfp4(method: Any) -> Scheme:
    weights = {"type": "float", "num_bits": 4, "group_size": method.group_size}
    return schemes.compressed(weights, None if getattr(method, "use_a16", False) else weights)


def _modelopt(method: Any) -> Scheme:
    config = method.quant_config
    if encoding := getattr(config, "weight_scale_encoding", None):
        raise Unsupported(f"we read no scales in the encoding {encoding}")
    return schemes.modelopt(config.quant_method, getattr(config, "group_size", None))


def _mxfp4(method: Any, values: str = "weight") -> Scheme:
    if getattr(method, "activation_key", None) is not None:
        raise Unsupported("we run MXFP4 only with plain activations")
    model = get_current_vllm_config().model_config.hf_text_config
    return schemes.mxfp4(values, is_deepseeks=getattr(model, "expert_dtype", None) == "fp4")


def _gpt_oss(method: Any) -> Scheme:
    if method.moe.activation.value != "swigluoai":  # whose constants this method supplies
        raise Unsupported("we run gpt-oss's format only with its activation")
    return _mxfp4(method)


_READERS: schemes.Readers = {
    "UnquantizedFusedMoEMethod": lambda method: schemes.PLAIN,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed,
    "CompressedTensorsW8A8Int8MoEMethod": _compressed,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_int4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "ModelOptFp8MoEMethod": _modelopt,
    "ModelOptNvFp4FusedMoE": _modelopt,
    "MoeWNA16Method": lambda method: schemes.wna16(method.quant_config),
    "AutoAWQMoEMethod": lambda method: schemes.awq(method.quant_config),
    "AutoGPTQMoEMethod": lambda method: schemes.gptq(method.quant_config),
    "GptOssMxfp4MoEMethod": _gpt_oss,
    "Mxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": lambda method: _mxfp4(method, "weight_packed"),
}
