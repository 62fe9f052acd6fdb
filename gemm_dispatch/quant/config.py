"""What a model's `config.json` says of the format of its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gemm_dispatch.formats import FORMATS, with_inputs
from gemm_dispatch.quant.config_fields import (
    Fields,
    Names,
    first_listed,
    flag,
    is_routed,
    is_target,
    matches,
    section,
    strings,
    unquoted,
)

FIELDS = ("quantization_config", "compression_config", "expert_dtype")
"""All that is read of a config."""
MODELOPT_FILE = "hf_quant_config.json"
"""Some releases state their format only there. See `with_modelopt`."""

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers")
_IGNORE_LISTS = ("exclude_modules", "ignore")
_GPTQ_LIST = "modules_in_block_to_quantize"
_COMPRESSED_FIELDS = ("type", "num_bits", "strategy", "group_size", "block_structure")
_MODELOPT = {
    "FP8": ("fp8", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", "dynamic"),
    "FP8_PB_WO": ("fp8_block", "dynamic"),
    "FP8_BLOCK_SCALES": ("fp8_block", "dynamic"),
    "W8A16_FP8": ("fp8", "plain"),
    "NVFP4": ("nvfp4", "dynamic"),
    "W4A16_NVFP4": ("nvfp4", "plain"),
}


class WeightFormat(NamedTuple):
    name: str
    """One of `FORMATS`."""
    group_size: int
    """How many values along K share a scale; 0 for all."""
    layout: str | None = None
    """For `from_checkpoint`: "gptq", "gptq_v2" or "awq", if the tensors lie as those have them."""
    inputs: str = "plain"
    """What the publisher does to activations: "plain", or a "dynamic" or "static" scale."""

    def with_inputs(self, input_format: str) -> WeightFormat:
        """Unchanged, if these weights cannot have such activations."""
        return self._replace(name=with_inputs(self.name, input_format) or self.name)

    @property
    def remark(self) -> str | None:
        """How we treat activations otherwise than the publisher, for a loader to log."""
        if not FORMATS[self.name].input_format:
            said = self.inputs != "plain" and "stay in 16 bits, though the checkpoint has fewer"
        elif self.inputs == "plain":
            said = "are quantised to 8 bits, though the checkpoint leaves them in 16"
        else:
            said = (
                self.inputs == "static" and "get dynamic scales, not the checkpoint's static ones"
            )
        return f"the activations of {self.name} weights {said}" if said else None


class QuantizationConfig:
    """Reads a config's own fields, not those of its sections.

    Whatever has no format here raises a `ValueError` that names it.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        stated = unquoted(config.get("quantization_config") or config.get("compression_config"))
        if stated is not None and not isinstance(stated, dict):
            raise ValueError(f"quantization_config must be an object, got {stated!r:.60}")
        stated = stated or {}
        self._stated: Fields = stated | section(stated, "quantization")
        self._expert_dtype = config.get("expert_dtype")

    def format_of(self, *names: str) -> WeightFormat | None:
        """That of one projection, or None if it is plain.

        `names` are its spellings, such as `model.layers.3.mlp.experts.0.up_proj`: a config may
        use the checkpoint's, transformers' or an engine's.
        """
        stated = self._stated
        if not stated or flag(stated, "dequantize", False):
            return None
        method = str(stated.get("quant_method")).strip().lower()
        has_algorithm = stated.get("moe_quant_algo") or stated.get("quant_algo")
        if has_algorithm or method.startswith("modelopt"):
            found = _modelopt(stated, names)
            # ModelOpt keeps the `quant_method` of the checkpoint that it started from.
            if found or method != "fp8":
                return found
        if method == "compressed-tensors":
            return _compressed(stated, names)
        if any(first_listed(strings(stated, field), names) for field in _SKIP_LISTS):
            return None
        if method == "fp8":
            return _fp8(stated, self._expert_dtype if is_routed(names) else None)
        if method not in _METHODS:
            raise _no_format("weights", {"quant_method": stated.get("quant_method")})
        return _METHODS[method](stated, names)

    def format_of_quantized(self, *names: str) -> WeightFormat:
        """That of one whose tensors are quantised, whatever a loose list of plain ones says."""
        if found := self.format_of(*names):
            return found
        stated = self._stated | dict.fromkeys(
            (*_SKIP_LISTS, *_IGNORE_LISTS, "dequantize", _GPTQ_LIST)
        )
        fields = {
            "quantization_config": self._stated and stated,
            "expert_dtype": self._expert_dtype,
        }
        if found := QuantizationConfig(fields).format_of(*names):
            return found
        raise ValueError(
            f"{names[0]} is quantised, but neither config.json's quantization_config nor "
            f"{MODELOPT_FILE} says how"
        )


def with_modelopt(config: Mapping[str, Any], beside: object) -> Fields:
    """`config`, with what `MODELOPT_FILE` says of the weights."""
    stated = beside.get("quantization", beside) if isinstance(beside, dict) else beside
    if not isinstance(stated, dict) or "quant_algo" not in stated:
        raise ValueError(f"{MODELOPT_FILE} must have a quant_algo, got {stated!r:.60}")
    own = own if isinstance(own := config.get("quantization_config"), dict) else {}
    # Only the KV cache is quantised; or the file is left from before we saved the model there.
    if not stated["quant_algo"] or own.get("quant_method") == "gemm_dispatch":
        return dict(config)
    return {**config, "quantization_config": own | stated}


def _compressed_group(weights: Fields, inputs: Fields) -> WeightFormat:
    """That of one group of compressed-tensors, from its `weights` and `input_activations`."""
    given = {"type": "int"} | weights
    is_symmetric = flag(given, "symmetric", True)
    usage = "plain" if not inputs else "dynamic" if inputs.get("dynamic") else "static"
    if given.get("actorder") in (None, False, "weight", "static"):  # those that move no column
        match given:
            case {"type": "int", "num_bits": 4}:
                size = 0 if given.get("strategy") == "channel" else given.get("group_size")
                if found := _int4(size, is_symmetric):
                    return found._replace(inputs=usage)
            case _ if not is_symmetric:
                pass
            case {"type": "float", "num_bits": 8, "block_structure": [128, 128] | "128x128"}:
                return _only("fp8_block", usage)
            case {"type": "float", "num_bits": 8, "strategy": "channel" | "tensor"}:
                return _only("fp8", usage)
            case {"type": "float", "num_bits": 4, "group_size": 16}:
                return _only("nvfp4", usage)
            case {"type": "float", "num_bits": 4, "group_size": 32}:
                if given.get("strategy") != "tensor_group":  # that has FP8 scales
                    return _only("mxfp4", usage)
            case {"type": "int", "num_bits": 8, "strategy": "channel"}:
                return _only("int8", usage)
    shown = (*_COMPRESSED_FIELDS, "symmetric", "actorder")
    said = {name: given[name] for name in shown if given.get(name) is not None}
    raise _no_format("compressed-tensors weights", said)


def _compressed(stated: Fields, names: Names) -> WeightFormat | None:
    groups = section(stated, "config_groups")
    if not groups and not stated.get("kv_cache_scheme"):
        raise _no_format("compressed-tensors", {"config_groups": stated.get("config_groups")})
    if rotations := section(stated, "transform_config").get("config_groups"):
        raise _no_format("compressed-tensors", {"transform_config": rotations})
    if (sparsity := section(stated, "sparsity_config").get("format")) not in (None, "dense"):
        raise _no_format("compressed-tensors", {"sparsity_config": sparsity})
    if any(is_target(target, names, to_ignore=True) for target in strings(stated, "ignore")):
        return None
    by_target = {
        target: section(groups, group)
        for group in groups
        for target in strings(section(groups, group), "targets") or ["Linear"]
    }
    if found := [target for target in by_target if is_target(target, names)]:
        # As in compressed-tensors: a name, then a pattern, then a class.
        group = by_target[min(found, key=lambda t: (t not in names, not t.startswith("re:"), t))]
        if weights := section(group, "weights"):
            inputs = section(group, "input_activations")
            stored = _compressed_group(weights, inputs)
            asks_for_fp8 = (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
            return stored.with_inputs("fp8") if asks_for_fp8 else stored
    return None


def _modelopt(stated: Fields, names: Names) -> WeightFormat | None:
    if any(first_listed(strings(stated, field), names, wildcards=True) for field in _IGNORE_LISTS):
        return None
    if is_routed(names) and stated.get("moe_quant_algo"):
        stated = stated | {"quant_algo": stated["moe_quant_algo"]}
    elif str(stated.get("quant_algo")).upper() == "MIXED_PRECISION":
        if not (layers := section(stated, "quantized_layers")):
            raise _no_format("MIXED_PRECISION weights", {"quantized_layers": None})
        if not (listed := first_listed(layers, names, wildcards=True)):
            return None
        stated = section(layers, listed)
    if not (known := _MODELOPT.get(str(stated.get("quant_algo")).strip().upper())):
        raise _no_format("ModelOpt's weights", {"quant_algo": stated.get("quant_algo")})
    found = _only(*known)
    if found.name == "nvfp4" and stated.get("group_size") not in (None, found.group_size):
        raise _no_format("NVFP4 weights", {"group_size": stated["group_size"]})
    return found


def _fp8(stated: Fields, expert_dtype: object) -> WeightFormat:
    if expert_dtype == "fp4":  # the rest then describes the other layers only
        return _only("mxfp4_fp8", "dynamic")
    if expert_dtype not in (None, "fp8"):
        raise _no_format("experts", {"expert_dtype": expert_dtype})
    choices = {
        "weight_block_size": (None, [128, 128]),
        "activation_scheme": (None, "dynamic", "static"),
        "fmt": (None, "e4m3"),
        "scale_fmt": (None, "float", "ue8m0"),
    }
    _require("FP8 weights", stated, choices)
    blocks = "fp8_block_ue8m0" if stated.get("scale_fmt") == "ue8m0" else "fp8_block"
    name = blocks if stated.get("weight_block_size") else "fp8"
    return _only(name, stated.get("activation_scheme") or "dynamic")


def _own(stated: Fields, names: Names) -> WeightFormat | None:
    """As `quantize_experts` leaves it. Of several formats, only the weights say which is where."""
    if not is_routed(names) or stated.get("formats") == []:
        return None
    match stated.get("formats"):
        case [{"format": str(name), "group_size": int(size)}]:
            if name in FORMATS and size in FORMATS[name].group_sizes:
                return WeightFormat(
                    name, size, inputs="dynamic" if FORMATS[name].input_format else "plain"
                )
    raise ValueError(
        f"expected one known format for the experts, got {stated.get('formats')!r:.200}"
    )


def _gptq(stated: Fields, names: Names) -> WeightFormat | None:
    for rule, changes in section(stated, "dynamic").items():
        if matches(rule.removeprefix("-:").removeprefix("+:"), names):
            if rule.startswith("-:"):
                return None
            stated = stated | section({rule: changes}, rule)
            break
    if listed := stated.get(_GPTQ_LIST):
        if isinstance(listed, list) and all(isinstance(step, list) for step in listed):
            listed = [name for step in listed for name in step]
        if not first_listed(strings({_GPTQ_LIST: listed}, _GPTQ_LIST), names):
            return None
    # Act-order moves nothing when a row is one group, or when the groups were fixed beforehand.
    is_in_order = stated.get("group_size") == -1 or flag(stated, "static_groups", False)
    layouts = None, "gptq", "gptq_v2"
    choices = {
        "bits": (4,),
        "desc_act": (None, False, is_in_order),
        "checkpoint_format": layouts,
        "format": layouts,
    }
    _require("GPTQ weights", stated, choices)
    if not (found := _int4(stated.get("group_size"), flag(stated, "sym", True))):
        raise _no_format("GPTQ weights", {"group_size": stated.get("group_size")})
    return found._replace(layout=stated.get("checkpoint_format") or stated.get("format") or "gptq")


def _awq(stated: Fields, names: Names) -> WeightFormat:
    older = {"bits": stated.get("w_bit"), "group_size": stated.get("q_group_size")}
    stated = older | stated | {"version": str(stated.get("version") or "gemm").lower()}
    choices = {"bits": (4,), "zero_point": (None, True), "version": ("gemm",)}
    _require("AWQ weights", stated, choices)
    if not (found := _int4(stated["group_size"], is_symmetric=False)):
        raise _no_format("AWQ weights", {"group_size": stated["group_size"]})
    return found._replace(layout="awq")


def _int4(group_size: Any, is_symmetric: bool) -> WeightFormat | None:
    if isinstance(group_size, bool):  # false would pass for 0, a whole row
        return None
    name, size = "int4" if is_symmetric else "int4_zp", 0 if group_size == -1 else group_size
    return WeightFormat(name, int(size)) if size in FORMATS[name].group_sizes else None


def _only(name: str, inputs: str = "plain") -> WeightFormat:
    (group_size,) = FORMATS[name].group_sizes
    return WeightFormat(name, group_size, inputs=inputs)


def _require(what: str, stated: Fields, choices: Mapping[str, tuple[object, ...]]) -> None:
    if other := {
        name: stated.get(name) for name in choices if stated.get(name) not in choices[name]
    }:
        raise _no_format(what, other)


def _no_format(what: str, fields: Fields) -> ValueError:
    said = ", ".join(f"{name}={value!r:.60}" for name, value in fields.items())
    return ValueError(f"gemm_dispatch has no format for {what} with {said}")


_METHODS: dict[str, Callable[[Fields, Names], WeightFormat | None]] = {
    "mxfp4": lambda stated, names: _only("mxfp4"),
    "gemm_dispatch": _own,
    "gptq": _gptq,
    "awq": _awq,
}
