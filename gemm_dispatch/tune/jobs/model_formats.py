"""Which formats a model's feed-forward layers have, given that no config lists their names."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from gemm_dispatch.dispatch.table_key import scheme_name
from gemm_dispatch.quant.config import QuantizationConfig
from gemm_dispatch.quant.config_fields import section

_STACKS = (
    *("layers", "model.layers", "model.language_model.layers", "language_model.model.layers"),
    *("backbone.layers", "thinker.model.layers", "transformer.h"),
)
_BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer", "moe")
_GATE = ("gate_proj", "w1", "gate_up_proj", "fc1", "c_fc", "dense_h_to_4h")
_UP = ("up_proj", "w3", "gate_up_proj", "fc1", "c_fc", "dense_h_to_4h")
_DOWN = ("down_proj", "w2", "fc2", "c_proj", "dense_4h_to_h")


def layer_schemes(
    config: dict[str, Any], layers: Iterable[int], experts: int, gated: bool
) -> list[tuple[str, str]]:
    """The schemes of `w13` and `w2`: each pair that one of these layers has."""
    quantization = QuantizationConfig(config)

    def scheme(layer: int, *projections: tuple[str, ...]) -> str:
        formats = {
            quantization.format_of(*_names(layer, expert, spellings))
            for expert in ((0, experts - 1) if experts > 1 else (None,))
            for spellings in projections
        }
        schemes = sorted({scheme_name(f.name, f.group_size) if f else "" for f in formats})
        if len(schemes) > 1:
            mixed = " and ".join(scheme or "plain" for scheme in schemes)
            raise ValueError(f"layer {layer} mixes {mixed} weights in one GEMM")
        return schemes[0]

    w13 = (_GATE, _UP) if gated else (_UP,)
    pairs = list(dict.fromkeys((scheme(layer, *w13), scheme(layer, _DOWN)) for layer in layers))
    if pairs == [("", "")]:
        _refuse_unknown_names(config, has_experts=experts > 1)
    return pairs


def _names(layer: int, expert: int | None, projections: tuple[str, ...]) -> list[str]:
    blocks = [f"{stack}.{layer}.{block}" for stack, block in itertools.product(_STACKS, _BLOCKS)]
    if expert is None:
        return [f"{block}.{name}" for block, name in itertools.product(blocks, projections)]
    blocks += [f"{stack}.{layer}" for stack in _STACKS]
    ends = ["", *(f"{index}.{name}" for index in ("", f".{expert}") for name in projections)]
    return [f"{block}.experts{end}" for block, end in itertools.product(blocks, ends)]


def _refuse_unknown_names(config: dict[str, Any], has_experts: bool) -> None:
    """Weights that a group targets under another name must not pass for plain."""
    match config.get("quantization_config") or config.get("compression_config"):
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            each = (section(groups, name) for name in groups)
            targets = json.dumps([group.get("targets") for group in each if group.get("weights")])
            if found := re.search(r'(?!"Linear")" *(?i:linear)[ .]*"', targets):
                raise ValueError(f'the target {found[0]} fits nothing; the class is "Linear"')
            if has_experts and (found := re.search(r'"[^"]*(?<!shared_)expert[^"]*"', targets)):
                raise ValueError(f"cannot tell whether the target {found[0]} means its experts")
