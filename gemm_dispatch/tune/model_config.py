"""Turns `--model`'s argument into sizes: a preset, a `config.json`, or a Hugging Face Hub id."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from gemm_dispatch.dispatch.table_key import SCHEMES, scheme_name
from gemm_dispatch.tune.presets import PRESETS, Model

# Each family's name for a size; where a config has several, the first wins.
_HIDDEN = ("moe_latent_size", "hidden_size", "d_model", "n_embd")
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
_INTERMEDIATE = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "d_ff", "n_inner")
_EXPERT_INTERMEDIATE = ("moe_intermediate_size", "expert_ffn_hidden_size", *_INTERMEDIATE)

_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_UNGATED = ("gpt2", "gpt_bigcode", "gpt_neox", "opt", "phi", "starcoder2", "nemotron", "nemotron_h")
_BIASED = ("gpt2", "gpt_bigcode", "gpt_neox", "opt", "phi", "starcoder2", "gpt_oss")
_MAX_SIZE = 1 << 20
_MAX_FILE_BYTES = 16 << 20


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
    scheme = _scheme(config)
    for section in _TEXT_SECTIONS:
        if isinstance(config.get(section), dict):
            config = config[section]
            scheme = _scheme(config) or scheme
    if isinstance(config.get("ffn_config"), dict):
        config = config["ffn_config"] | {k: v for k, v in config.items() if v is not None}
    family = config.get("model_type")
    gated, bias = family not in _UNGATED, family in _BIASED or config.get("mlp_bias") is True
    hidden = _size(config, _HIDDEN, "hidden size")

    if not _has_experts(config):
        # GPT-2 and its descendants leave the usual width unsaid.
        defaults = (
            {"n_inner": 4 * hidden} if "n_embd" in config and not config.get("n_inner") else {}
        )
        intermediate = _size(config | defaults, _INTERMEDIATE, "intermediate size")
        return Model(name, 1, 1, hidden, intermediate, gated, bias, scheme=scheme)
    experts = _size(config, _EXPERTS, "number of experts")
    top_k = _size(config, _TOP_K, "number of experts per token")
    if top_k > experts:
        raise ValueError(f"a token cannot pick {top_k} of {experts} experts")
    intermediate = _size(config, _EXPERT_INTERMEDIATE, "expert's intermediate size")
    sizes, is_gpt_oss = (experts, top_k, hidden, intermediate), family == "gpt_oss"
    return Model(
        name, *sizes, gated, bias, interleaved=is_gpt_oss, transposed=is_gpt_oss, scheme=scheme
    )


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


def _has_experts(config: dict[str, Any]) -> bool:
    stated = [config[name] for name in _EXPERTS if name in config]
    if stated:
        return any(value not in (None, 0, 1) for value in stated)
    # An unknown spelling must not pass for a dense model.
    hints = (name for name in config if re.search(r"expert|(^|_)moe", name, re.IGNORECASE))
    return any(config[name] for name in hints)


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
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError("too large to be a model's config.json")
    try:
        # Only ASCII fields matter, so text in a legacy code page does no harm.
        config = json.loads(content.decode(json.detect_encoding(content), errors="replace"))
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
