"""What a model's `config.json` says of the format of its weights."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gemm_dispatch.formats import FORMATS

FIELDS = ("quantization_config", "compression_config", "expert_dtype")
"""All that is read of a config."""

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers")
_COMPRESSED_FIELDS = ("type", "num_bits", "strategy", "group_size", "block_structure")
_NAME = re.compile(r"[\w.]*")
_QUOTED = re.compile(r"\s*(true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?)\s*")


class WeightFormat(NamedTuple):
    name: str
    """One of `FORMATS`."""
    group_size: int
    """How many values along K share a scale; 0 for all."""


class QuantizationConfig:
    """Reads a config's own fields, not those of its sections.

    Whatever has no format here raises a `ValueError` that names it.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        stated = unquoted(config.get("quantization_config") or config.get("compression_config"))
        if stated is not None and not isinstance(stated, dict):
            raise ValueError(f"quantization_config must be an object, got {stated!r:.60}")
        self._stated: dict[str, Any] = stated or {}
        self._expert_dtype = config.get("expert_dtype")

    def format_of(self, *names: str) -> WeightFormat | None:
        """That of one projection, or None if it is plain.

        `names` are its spellings, such as `model.layers.3.mlp.experts.0.up_proj`: a config may
        use the checkpoint's, transformers' or an engine's.
        """
        stated = self._stated
        if not stated or stated.get("dequantize") is True:
            return None
        # ModelOpt keeps the `quant_method` of the checkpoint that it started from.
        if algorithm := stated.get("moe_quant_algo") or stated.get("quant_algo"):
            raise _no_format("ModelOpt's weights", {"quant_algo": algorithm})
        method = str(stated.get("quant_method")).lower()
        if method == "compressed-tensors":
            return _compressed(stated, names)
        if any(_is_skipped(_strings(stated, field), names) for field in _SKIP_LISTS):
            return None
        if method == "fp8":
            return _fp8(stated, self._expert_dtype if _is_routed(names) else None)
        if method == "mxfp4":
            return _only("mxfp4")
        if method == "gemm_dispatch":
            return _own(stated) if _is_routed(names) else None
        if method == "gptq":
            return _gptq(stated, names)
        raise _no_format("weights", {"quant_method": stated.get("quant_method")})


def unquoted(value: Any) -> Any:
    """JSON with each quoted number or boolean, at any depth, as what it spells."""
    if isinstance(value, dict):
        return {name: unquoted(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [unquoted(item) for item in value]
    return (
        json.loads(value.strip()) if isinstance(value, str) and _QUOTED.fullmatch(value) else value
    )


def _fp8(stated: dict[str, Any], expert_dtype: object) -> WeightFormat:
    if expert_dtype == "fp4":  # the rest then describes the other layers only
        return _only("mxfp4")
    if expert_dtype not in (None, "fp8"):
        raise _no_format("experts", {"expert_dtype": expert_dtype})
    usual = {"weight_block_size": [128, 128], "activation_scheme": "dynamic", "fmt": "e4m3"}
    given = usual | {"weight_block_size": None} | stated
    if unusual := {name: given[name] for name in usual if given[name] != usual[name]}:
        raise _no_format("FP8 weights", unusual)
    return _only("fp8_block")


def _own(stated: dict[str, Any]) -> WeightFormat:
    """As `quantize_experts` leaves it. Of several formats, only the weights say which is where."""
    match stated.get("formats"):
        case [{"format": str(name), "group_size": int(size)}]:
            if name in FORMATS and size in FORMATS[name].group_sizes:
                return WeightFormat(name, size)
    raise ValueError(
        f"expected one known format for the experts, got {stated.get('formats')!r:.200}"
    )


def _gptq(stated: dict[str, Any], names: Collection[str]) -> WeightFormat | None:
    for rule, changes in _object(stated, "dynamic").items():
        if _matches(rule.removeprefix("-:").removeprefix("+:"), names):
            if rule.startswith("-:"):
                return None
            stated = stated | _object({rule: changes}, rule)
            break
    usual = {"bits": 4, "sym": True, "desc_act": False, "modules_in_block_to_quantize": None}
    given = usual | {"bits": None} | stated
    unusual = {name: given[name] for name in usual if given[name] != usual[name]}
    if (size := stated.get("group_size")) not in FORMATS["int4"].group_sizes:
        unusual["group_size"] = size
    if unusual:
        raise _no_format("GPTQ weights", unusual)
    return WeightFormat("int4", int(stated["group_size"]))


def _compressed(stated: dict[str, Any], names: Collection[str]) -> WeightFormat | None:
    groups = _object(stated, "config_groups")
    if not groups and not stated.get("kv_cache_scheme"):
        raise _no_format("compressed-tensors", {"config_groups": stated.get("config_groups")})
    if any(_is_target(target, names, to_ignore=True) for target in _strings(stated, "ignore")):
        return None
    by_target = {
        target: _object(groups, group)
        for group in groups
        for target in _strings(_object(groups, group), "targets") or ["Linear"]
    }
    if found := [target for target in by_target if _is_target(target, names)]:
        # As in compressed-tensors: a name, then a pattern, then a class.
        best = min(found, key=lambda t: (t not in names, not t.startswith("re:"), t))
        weights = _object(by_target[best], "weights")
        return _compressed_weights(weights) if weights else None
    return None


def _compressed_weights(weights: dict[str, Any]) -> WeightFormat:
    given = {"type": "int"} | weights
    is_reordered = given.get("actorder") in ("group", "dynamic", True)
    if given.get("symmetric") is not False and not is_reordered:
        match given:
            case {"type": "float", "num_bits": 8, "block_structure": [128, 128] | "128x128"}:
                return _only("fp8_block")
            case {"type": "float", "num_bits": 4, "group_size": 32}:
                if given.get("strategy") != "tensor_group":  # that has FP8 scales
                    return _only("mxfp4")
            case {"type": "int", "num_bits": 8, "strategy": "channel"}:
                return _only("int8")
            case {"type": "int", "num_bits": 4, "group_size": size}:
                if size in FORMATS["int4"].group_sizes:
                    return WeightFormat("int4", int(size))
    shown = (*_COMPRESSED_FIELDS, "symmetric", "actorder")
    said = {name: given[name] for name in shown if given.get(name) is not None}
    raise _no_format("compressed-tensors weights", said)


def _is_target(target: str, names: Collection[str], to_ignore: bool = False) -> bool:
    """compressed-tensors names modules in full, by `re:` and a pattern, or by class."""
    if target.startswith("re:"):
        return _matches(target.removeprefix("re:"), names, to_ignore)
    is_experts_class = re.fullmatch(r"(?!\w*Shared)\w*(Experts|FusedMoE)", target)
    return target in names or target == "Linear" or bool(is_experts_class and _is_routed(names))


def _is_skipped(entries: list[str], names: Collection[str]) -> bool:
    """An entry is a pattern, or whole parts of a name: `gate` is the router, not `gate_proj`."""
    dotted = "".join(f".{name}.\n" for name in names)
    parts = set(dotted.split("."))  # rules most entries out, and there may be thousands

    def fits(entry: str) -> bool:
        if not _NAME.fullmatch(entry):
            return _matches(entry, names, to_ignore=True)
        return parts.issuperset(entry.split(".")) and f".{entry.strip('.')}." in dotted

    return any(map(fits, entries))


def _matches(pattern: str, names: Collection[str], to_ignore: bool = False) -> bool:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"quantization_config has a bad pattern, {pattern!r}: {error}") from None
    # "All but this" fits every spelling that the model does not use.
    return (all if to_ignore and "(?!" in pattern else any)(map(compiled.match, names))


def _is_routed(names: Collection[str]) -> bool:
    return any("experts" in name.split(".") for name in names)


def _object(fields: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := fields.get(name) or {}, dict):
        raise ValueError(f"quantization_config's {name} must be an object, got {value!r:.60}")
    return value


def _strings(fields: dict[str, Any], name: str) -> list[str]:
    value = fields.get(name) or []
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"quantization_config's {name} must be a list of names, got {value!r:.60}")
    return value


def _only(name: str) -> WeightFormat:
    (group_size,) = FORMATS[name].group_sizes
    return WeightFormat(name, group_size)


def _no_format(what: str, fields: dict[str, Any]) -> ValueError:
    said = ", ".join(f"{name}={value!r:.60}" for name, value in fields.items())
    return ValueError(f"gemm_dispatch has no format for {what} with {said}")
