"""Which of our formats a vLLM method loads, and under what names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gemm_dispatch.formats import FORMATS


class Unsupported(Exception):
    """Why a layer stays vLLM's."""


class Scheme(NamedTuple):
    """The names are of parameters, after `w13_` or `w2_`."""

    format: str | None
    values: str = "weight"
    scales: str = "weight_scale"
    group_size: int | None = None


def scheme_of(method: Any) -> Scheme:
    """By the exact class, since a subclass may load or compute something else."""
    kind = type(method)
    if kind.__name__ not in _READERS or not kind.__module__.startswith("vllm."):
        raise Unsupported(f"we have no format for {kind.__name__}")
    return _READERS[kind.__name__](method)


def _fp8_blocks(method: Any, scales: str, is_static: bool) -> Scheme:
    # vLLM may cut a checkpoint's blocks smaller, to fit the shards.
    block = getattr(method, "moe_block_shape", method.weight_block_size)
    if list(block or ()) != [128, 128] or is_static:
        raise Unsupported("we run FP8 only in blocks of 128 by 128, with dynamic scales")
    return Scheme("fp8_block", scales=scales)


def _fp8(method: Any) -> Scheme:
    is_static = method.quant_config.activation_scheme != "dynamic"
    return _fp8_blocks(method, method.weight_scale_name, is_static)


def _compressed_int8(method: Any) -> Scheme:
    if not (method.weight_quant.symmetric and method.input_quant.symmetric):
        raise Unsupported("we run no zero points")
    return Scheme("int8")


def _int4(scheme: Scheme, bits: int, is_symmetric: bool, is_reordered: bool) -> Scheme:
    if bits != 4:
        raise Unsupported(f"we run no {bits}-bit weights with 16-bit activations")
    if not is_symmetric:
        raise Unsupported("we run no zero points")
    if is_reordered:
        raise Unsupported("we run no act-order")
    if scheme.group_size not in FORMATS["int4"].group_sizes:
        raise Unsupported("we run int4 only in groups of 32, 64 or 128")
    return scheme


def _compressed_int4(method: Any) -> Scheme:
    weights = method.weight_quant
    if method.input_quant is not None or weights.type != "int":
        raise Unsupported("we run packed weights only as integers, with plain activations")
    scheme = Scheme("int4", "weight_packed", group_size=weights.group_size)
    return _int4(scheme, weights.num_bits, weights.symmetric, weights.actorder in _BY_G_IDX)


def _gptq(method: Any) -> Scheme:
    config = method.quant_config
    scheme = Scheme("int4", "qweight", "scales", config.group_size)
    return _int4(scheme, config.weight_bits, config.is_sym, config.desc_act)


def _mxfp4(method: Any, values: str = "weight") -> Scheme:
    if getattr(method, "activation_key", None) is not None:
        raise Unsupported("we run MXFP4 only with plain activations")
    return Scheme("mxfp4", values)


def _gpt_oss(method: Any) -> Scheme:
    if method.moe.activation.value != "swigluoai":  # whose constants this method supplies
        raise Unsupported("we run gpt-oss's format only with its activation")
    return _mxfp4(method)


_BY_G_IDX = "group", "dynamic"
_READERS: dict[str, Callable[[Any], Scheme]] = {
    "UnquantizedFusedMoEMethod": lambda method: Scheme(None),
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method: _fp8_blocks(
        method, "weight_scale", method.static_input_scales
    ),
    "CompressedTensorsW8A8Int8MoEMethod": _compressed_int8,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_int4,
    "AutoGPTQMoEMethod": _gptq,
    "GptOssMxfp4MoEMethod": _gpt_oss,
    "Mxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": lambda method: _mxfp4(method, "weight_packed"),
}
