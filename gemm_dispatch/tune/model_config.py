"""Turns `--model`'s argument into sizes: a preset, a `config.json`, or a Hugging Face Hub id."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from gemm_dispatch.dispatch.table_key import SCHEMES, scheme_name
from gemm_dispatch.tune import model_families as families
from gemm_dispatch.tune.presets import PRESETS, Model
from gemm_dispatch.tune.text_file import read_text

# Each family's name for a size; where a config has several, the first wins.
_HIDDEN = ("moe_latent_size", "hidden_size", "d_model", "n_embd", "n_embed")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)
_INTERMEDIATE = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "d_ff", "dff", "n_inner")
_EXPERT_INTERMEDIATE = ("moe_intermediate_size", "expert_ffn_hidden_size")
_MOE_SWITCHES = ("enable_moe_block", "is_moe")

_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_MAX_SIZE = 1 << 20


def find_model(name: str) -> Model:
    """Raises `ValueError`, with the cause, if `name` does not lead to a model's sizes."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    path = Path(name)
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and path.suffix != ".json":
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise ValueError(
                f"model {name!r} is not a file, a Hub id (owner/name) or a preset "
                f"({', '.join(PRESETS)}, or all)"
            )
        path = _download_config(name)
    try:
        return model_from_config(name, _read_json(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def model_from_config(name: str, config: dict[str, Any]) -> Model:
    config = _text_model(config)
    family = str(config.get("model_type"))
    if family in families.NO_FEED_FORWARD:
        raise ValueError(f"a {family} model has no feed-forward layer")
    hidden = _size(config, _HIDDEN, "hidden size")
    if _has_experts(config, family):
        experts, top_k, intermediate = _expert_sizes(config, family)
    else:
        experts, top_k, intermediate = 1, 1, _dense_intermediate(config, family, hidden)
    bias = config.get(families.BIAS_FIELD.get(family, "mlp_bias"), family in families.BIASED)
    return Model(
        name,
        experts,
        top_k,
        hidden,
        intermediate,
        gated=family not in families.UNGATED,
        bias=bias is True,
        interleaved=family == "gpt_oss",
        transposed=family in families.TRANSPOSED,
        scheme=_scheme(config),
    )


def _text_model(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's own fields: the sizes around them may be a vision tower's."""
    while section := next((name for name in _TEXT_SECTIONS if config.get(name)), None):
        if not isinstance(config[section], dict):
            raise ValueError(f"{section} must be an object, got {config[section]!r:.60}")
        inherited = {name: config.get(name) for name in ("model_type", "quantization_config")}
        config = _stated(inherited) | _stated(config[section], keep=_EXPERTS)
    if isinstance(feed_forward := config.get("ffn_config"), dict):
        return feed_forward | _stated(config)
    return config


def _stated(config: dict[str, Any], keep: tuple[str, ...] = ()) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value is not None or name in keep}


def _dense_intermediate(config: dict[str, Any], family: str, hidden: int) -> int:
    is_unsaid = all(config.get(name) is None for name in _INTERMEDIATE)
    if is_unsaid and ("n_embd" in config or family in families.FOUR_TIMES_HIDDEN):
        return hidden * _size({"expansion_ratio": 4} | config, ("expansion_ratio",), "ratio")
    if family == "lfm2":
        return _lfm2_intermediate(config)
    size = _size(config, _INTERMEDIATE, "intermediate size")
    return max(size // 2, 1) if family in families.COUNTS_GATE_AND_UP else size


def _lfm2_intermediate(config: dict[str, Any]) -> int:
    size = _size(config, ("block_ff_dim", *_INTERMEDIATE), "intermediate size")
    if not config.get("block_auto_adjust_ff_dim", True):
        return size
    size, factor = 2 * size // 3, config.get("block_ffn_dim_multiplier", 1)
    if factor is None:
        return size
    if type(factor) not in (int, float) or not 1 <= factor * size <= _MAX_SIZE:
        raise ValueError(f"block_ffn_dim_multiplier gives no usable size, got {factor!r:.60}")
    step = _size({"block_multiple_of": 256} | config, ("block_multiple_of",), "multiple")
    return -(-int(factor * size) // step) * step


def _expert_sizes(config: dict[str, Any], family: str) -> tuple[int, int, int]:
    """How many there are, how many a token picks, and their intermediate size."""
    if family == "doge":
        raise ValueError("doge's experts are single vectors, and make no GEMM")
    experts = _agreed_size(config, _EXPERTS, "number of experts")
    fixed = families.FIXED_TOP_K.get(family)
    top_k = fixed or _agreed_size(config, _TOP_K, "number of experts per token")
    if top_k > experts:
        raise ValueError(f"a token cannot pick {top_k} of {experts} experts")

    match config.get("moe_intermediate_size"):
        case [text, _vision] if family.startswith("ernie4_5"):
            config = config | {"moe_intermediate_size": text}
    # An unknown spelling must not give way to the dense layers' size.
    has_own_size = families.HAS_NARROW_EXPERTS.search(family) or any(
        re.match(r"(routed_)?(moe|experts?)_(inter|ffn|hidden).*(size|dim)", name)
        for name in _stated(config)
    )
    shared = () if has_own_size else (*_INTERMEDIATE, "decoder_ffn_dim")
    names = (*_EXPERT_INTERMEDIATE, *shared)
    return experts, top_k, _size(config, names, "expert's intermediate size")


def _scheme(config: dict[str, Any]) -> str:
    """Empty for any other method too: such weights are dequantised before they come here."""
    match config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [128, 128]}:
            return "fp8_block"
        case {"quant_method": "mxfp4"}:
            return "mxfp4"
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            return next(filter(None, map(_compressed_scheme, groups.values())), "")
    return ""


def _compressed_scheme(group: object) -> str:
    match group:
        case {"weights": {"symmetric": False}}:
            return ""
        case {"weights": {"type": "float", "num_bits": 8, "block_structure": [128, 128]}}:
            return "fp8_block"
        case {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}:
            return "int8"
        case {"weights": {"type": "int", "num_bits": 4, "group_size": int(size)}}:
            return name if (name := scheme_name("int4", size)) in SCHEMES else ""
    return ""


def _has_experts(config: dict[str, Any], family: str) -> bool:
    if any(config.get(name) is False for name in _MOE_SWITCHES):
        return False
    if stated := [config[name] for name in _EXPERTS if config.get(name) is not None]:
        return any(str(value).strip() not in ("0", "1", "0.0", "1.0") for value in stated)
    if any(name in config for name in _EXPERTS):  # null, as in a family's dense members
        return any(config.get(name) not in (None, 0, 1) for name in _TOP_K)
    # An unknown spelling must not pass for a dense model.
    hints = (name for name in config if re.search(r"expert|(^|_)moe", name, re.IGNORECASE))
    return any(config[name] for name in hints) or bool(families.HAS_EXPERTS.search(family))


def _agreed_size(config: dict[str, Any], synonyms: tuple[str, ...], meaning: str) -> int:
    sizes = {n: _size(config, (n,), meaning) for n in synonyms if config.get(n) is not None}
    if len(set(sizes.values())) > 1:
        stated = " and ".join(f"{name} is {size}" for name, size in sizes.items())
        raise ValueError(f"the {meaning} is ambiguous: {stated}")
    return _size(config, synonyms, meaning)


def _size(config: dict[str, Any], names: tuple[str, ...], meaning: str) -> int:
    name = next((name for name in names if config.get(name) is not None), None)
    if name is None:
        raise ValueError(f"found no {meaning}; expected one of the fields {', '.join(names)}")
    value = config[name]
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        value = value[0]  # one per layer, all alike
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if type(value) not in (int, float) or not 1 <= value <= _MAX_SIZE or value % 1:
        raise ValueError(
            f"{name} must be one whole number from 1 to {_MAX_SIZE}, got {config[name]!r:.60}"
        )
    return int(value)


def _read_json(path: Path) -> dict[str, Any]:
    text = read_text(path, "a model's config.json")
    if text.startswith("version https://git-lfs"):
        raise ValueError("a Git LFS pointer, not the file itself; run `git lfs pull`")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"expected a JSON object, got {type(config).__name__}")
    return config


def _download_config(hub_id: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"{hub_id} is not a file, and the Hub needs `pip install huggingface_hub`"
        ) from None
    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except Exception as error:  # its errors share no base class with its HTTP client's
        cause = " ".join(str(error).split())
        raise ValueError(f"{hub_id} is not a file, and the Hub gave no config: {cause}") from None
