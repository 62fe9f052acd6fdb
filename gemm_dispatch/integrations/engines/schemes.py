"""Which of our formats a layer's parameters hold, and under what names.

The engine has found which layers are quantised, so each reader states only one layer's fields.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.formats.nibbles import nibbles_of
from gemm_dispatch.quant.config import QuantizationConfig, WeightFormat


class Unsupported(Exception):
    """Why a layer stays the engine's."""


class Scheme(NamedTuple):
    weights: WeightFormat | None
    names: tuple[str, ...] = ("weight", "weight_scale")
    """Of each part's parameter, after `w13_` or `w2_`."""
    as_published: Callable[..., tuple[Tensor, ...]] = lambda *parts: parts
    """From those parameters, what `from_checkpoint` takes."""
    packed_as: str | None = None
    """The format that plain weights are given once they are loaded."""

    @property
    def format(self) -> str | None:
        return self.weights.name if self.weights else None

    @property
    def is_packed(self) -> bool:
        return bool(self.weights and FORMATS[self.weights.name].is_packed)

    @property
    def remark(self) -> str | None:
        """How we depart from the checkpoint, for the log."""
        if self.packed_as:
            return f"plain weights are packed in {self.packed_as}"
        return self.weights.remark if self.weights else None

    @property
    def travels_as_fp8(self) -> bool:
        """Whether an all-to-all, which makes blocks of FP8, may quantise the tokens for us."""
        return self.format in ("fp8_block", "fp8_block_ue8m0")


PLAIN = Scheme(None, ("weight",))
Readers = Mapping[str, Callable[[Any], Scheme]]


def read(method: Any, readers: Readers, package: str) -> Scheme:
    """By the exact class, since a subclass may load or compute something else."""
    kind = type(method)
    if kind.__name__ not in readers or not kind.__module__.startswith(f"{package}."):
        raise Unsupported(f"we have no format for {kind.__name__}")
    return _with_chosen_format(_with_chosen_inputs(readers[kind.__name__](method)))


def _with_chosen_format(scheme: Scheme) -> Scheme:
    if (chosen := settings.engine_format().lower()) not in ("", "bf12"):
        raise ValueError(f"GEMM_DISPATCH_FORMAT must be bf12 or unset, got {chosen!r}")
    return scheme if scheme.weights else scheme._replace(packed_as=chosen or None)


def _with_chosen_inputs(scheme: Scheme) -> Scheme:
    if (chosen := settings.engine_input_format().lower()) not in ("", "fp8", "plain"):
        raise ValueError(f"GEMM_DISPATCH_INPUT_FORMAT must be fp8, plain or unset, got {chosen!r}")
    return scheme._replace(weights=scheme.weights and scheme.weights.with_inputs(chosen))


def fp8(block: list[int] | None, activation_scheme: str, model: Any) -> Scheme:
    """`model` is transformers' config, for a field that the engines drop."""
    published = getattr(model, "quantization_config", None) or {}
    stated: dict[str, Any] = {"weight_block_size": block, "scale_fmt": published.get("scale_fmt")}
    weights = _format(quant_method="fp8", activation_scheme=activation_scheme, **stated)
    return Scheme(weights, ("weight", "weight_scale_inv" if block else "weight_scale"))


def mxfp4(values: str = "weight", *, is_deepseeks: bool = False) -> Scheme:
    if is_deepseeks:
        return Scheme(_format(quant_method="fp8", expert_dtype="fp4"), (values, "weight_scale"))
    return Scheme(_format(quant_method="mxfp4"), (values, "weight_scale"))


def modelopt(algorithm: str, group_size: int | None = None) -> Scheme:
    weights = _format(quant_algo=algorithm, group_size=group_size)
    return _of(weights, "weight", "weight_scale", "weight_scale_2")


def compressed(weights: Any, inputs: Any, is_transposed: bool = False) -> Scheme:
    """From compressed-tensors' `QuantizationArgs`, or their fields."""
    inputs = dict(inputs or {})
    group = {"weights": dict(weights), "input_activations": inputs}
    found = _format(quant_method="compressed-tensors", config_groups={"experts": group})
    if found.name == "nvfp4":
        scheme = _of(found, "weight_packed", "weight_scale", "weight_global_scale")
        return scheme._replace(as_published=lambda *parts: (*parts[:2], 1 / parts[2]))
    published = FORMATS[FORMATS[found.name].published_name]
    if bool(inputs) != bool(published.input_format) or inputs.get("symmetric") is False:
        raise Unsupported(f"we run {published.name} with other activations")
    if inputs:
        return Scheme(found)
    scheme = _of(found, "weight_packed", "weight_scale", "weight_zero_point")
    return scheme._replace(as_published=_transposed) if is_transposed else scheme


def gptq(config: Any) -> Scheme:
    return _int4(config, "gptq", sym=config.is_sym, desc_act=config.desc_act)


def awq(config: Any) -> Scheme:
    return _int4(config, "awq", zero_point=config.zero_point)


def wna16(config: Any) -> Scheme:
    """`--quantization moe_wna16`, which turns GPTQ's and AWQ's tensors into bytes as it loads."""
    method = config.linear_quant_method.removesuffix("_marlin")
    stated = {"sym": not config.has_zp, "zero_point": config.has_zp}
    scheme = _int4(config, method, desc_act=config.full_config.get("desc_act"), **stated)
    assert scheme.weights
    if config.has_zp and scheme.weights.layout == "gptq_v2":
        raise Unsupported("moe_wna16 reads the zero points of gptq_v2 as gptq's")
    return Scheme(scheme.weights._replace(layout=None), scheme.names, _from_bytes)


def _int4(config: Any, method: str, **stated: Any) -> Scheme:
    stated |= {name: config.full_config.get(name) for name in ("checkpoint_format", "version")}
    sizes = {"bits": config.weight_bits, "group_size": config.group_size}
    return _of(_format(quant_method=method, **sizes, **stated), "qweight", "scales", "qzeros")


def _transposed(*parts: Tensor) -> tuple[Tensor, ...]:
    return tuple(part.mT for part in parts)


def _from_bytes(values: Tensor, scales: Tensor, *zeros: Tensor) -> tuple[Tensor, ...]:
    return values.view(torch.int32), scales, *(nibbles_of(pairs.mT).mT for pairs in zeros)


def _of(weights: WeightFormat, *names: str) -> Scheme:
    return Scheme(weights, names[: len(FORMATS[weights.name].parts)])


def _format(*, expert_dtype: str | None = None, **stated: Any) -> WeightFormat:
    config = {"quantization_config": stated, "expert_dtype": expert_dtype}
    try:
        return QuantizationConfig(config).format_of_quantized("experts")
    except ValueError as error:
        raise Unsupported(str(error).replace("gemm_dispatch has", "we have")) from None
