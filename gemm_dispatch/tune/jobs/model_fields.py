"""A model's sizes, from the names that its family gives them in `config.json`."""

from __future__ import annotations

import re
from typing import Any

from gemm_dispatch.quant.config import FIELDS
from gemm_dispatch.quant.config_fields import flag
from gemm_dispatch.tune.jobs import model_families as families
from gemm_dispatch.tune.jobs.presets import Model

# Each family's name for a size; where a config has several, the first wins.
_LATENT = ("moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size")
_HIDDEN = ("hidden_size", "d_model", "n_embd", "n_embed")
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
_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_MOE_SWITCHES = ("enable_moe_block", "is_moe")

_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
MAX_SIZE = 1 << 20
_MAX_LAYERS = 1024


def model_from_fields(name: str, config: dict[str, Any]) -> Model:
    """`config` is the language model's own. The weights are taken to be plain."""
    family = str(config.get("model_type"))
    if family in families.NO_FEED_FORWARD:
        raise ValueError(f"a {family} model has no feed-forward layer")
    has_experts = _has_experts(config, family)
    hidden = (has_experts and latent_size(config)) or _size(config, _HIDDEN, "hidden size")
    if has_experts:
        experts, top_k, intermediate = _expert_sizes(config, family)
    else:
        experts, top_k, intermediate = 1, 1, _dense_intermediate(config, family, hidden)
    if not 1 <= intermediate <= MAX_SIZE:  # some families work it out
        raise ValueError(f"the intermediate size must be from 1 to {MAX_SIZE}, got {intermediate}")
    return Model(
        name,
        experts,
        top_k,
        hidden,
        intermediate,
        gated=family not in families.UNGATED,
        bias=_is_on(config, families.BIAS_FIELD.get(family, "mlp_bias"), family in families.BIASED),
        interleaved=family == "gpt_oss",
        transposed=family in families.TRANSPOSED,
        gemms_transposed=family in families.TRANSPOSED,
    )


def latent_size(config: dict[str, Any]) -> int | None:
    """The width of experts that are narrower than the model."""
    if _stated(config).keys() & _LATENT:
        return _size(config, _LATENT, "experts' hidden size")
    # An unknown spelling must not give way to the model's width.
    for name in _stated(config):
        if re.fullmatch(r"(routed_)?(moe|experts?)_(hidden_dim|latent_(size|dim))", name):
            raise ValueError(f"cannot tell what {name} means; the experts' width is {_LATENT[0]}")
    return None


def stated_experts(config: dict[str, Any]) -> list[object]:
    return [config[name] for name in _EXPERTS if config.get(name) is not None]


def top_k_of(config: dict[str, Any], experts: int, defaults: dict[str, Any]) -> int:
    fixed = families.FIXED_TOP_K.get(str(config.get("model_type")))
    source = config if _stated(config).keys() & _TOP_K else defaults
    top_k = fixed or _agreed_size(source, _TOP_K, "number of experts per token")
    if top_k > experts:
        raise ValueError(f"a token cannot pick {top_k} of {experts} experts")
    return top_k


def layer_count(config: dict[str, Any]) -> int:
    """1 if it is not stated."""
    count = _size({"n_layers": 1} | _stated(config), _LAYERS, "number of layers")
    if count > _MAX_LAYERS:
        raise ValueError(f"expected at most {_MAX_LAYERS} layers, got {count}")
    return count


def layers_like(model: Model, config: dict[str, Any]) -> range:
    """The numbers of the layers that have this feed-forward layer."""
    count, dense = layer_count(config), 0
    if model.experts > 1 and config.get("first_k_dense_replace"):
        dense = _size(config, ("first_k_dense_replace",), "number of dense layers")
    return range(dense if dense < count else 0, count)


def text_model(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's own fields: the sizes around them may be a vision tower's."""
    while section := next((name for name in _TEXT_SECTIONS if config.get(name)), None):
        if not isinstance(config[section], dict):
            raise ValueError(f"{section} must be an object, got {config[section]!r:.60}")
        inherited = {name: config.get(name) for name in ("model_type", *FIELDS)}
        config = _stated(inherited) | _stated(config[section], keep=_EXPERTS)
    if isinstance(feed_forward := config.get("ffn_config"), dict):
        return feed_forward | _stated(config)
    return config


def _stated(config: dict[str, Any], keep: tuple[str, ...] = ()) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value is not None or name in keep}


def _is_on(config: dict[str, Any], name: str, default: bool) -> bool:
    """Null is off, as transformers takes it."""
    return flag(config, name, False) if name in config else default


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
    if not _is_on(config, "block_auto_adjust_ff_dim", True):
        return size
    size, factor = 2 * size // 3, config.get("block_ffn_dim_multiplier", 1)
    if factor is None:
        return size
    if type(factor) not in (int, float) or not 1 <= factor * size <= MAX_SIZE:
        raise ValueError(f"block_ffn_dim_multiplier gives no usable size, got {factor!r:.60}")
    step = _size({"block_multiple_of": 256} | config, ("block_multiple_of",), "multiple")
    return -(-int(factor * size) // step) * step


def _expert_sizes(config: dict[str, Any], family: str) -> tuple[int, int, int]:
    """How many there are, how many a token picks, and their intermediate size."""
    if family == "doge":
        raise ValueError("doge's experts are single vectors, and make no GEMM")
    experts = _agreed_size(config, _EXPERTS, "number of experts")
    top_k = top_k_of(config, experts, defaults={})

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


def _has_experts(config: dict[str, Any], family: str) -> bool:
    if not all(flag(config, name, True) for name in _MOE_SWITCHES):
        return False
    if stated := stated_experts(config):
        return any(str(value) not in ("0", "1", "0.0", "1.0") for value in stated)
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
    if type(value) not in (int, float) or not 1 <= value <= MAX_SIZE or value % 1:
        raise ValueError(
            f"{name} must be one whole number from 1 to {MAX_SIZE}, got {config[name]!r:.60}"
        )
    return int(value)
