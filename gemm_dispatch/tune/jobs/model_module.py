"""A model's expert layers as transformers builds them, on the meta device."""

from __future__ import annotations

import importlib.util
import re
from typing import Any, NamedTuple

import torch

from gemm_dispatch.quant.config import FIELDS
from gemm_dispatch.tune.jobs.model_fields import MAX_SIZE

# These could have it fetch code, or have no bearing on shapes.
_LEFT_OUT = re.compile(
    rf"auto_map|.*_implementation.*|id2label|num_labels|.*_version|{'|'.join(FIELDS)}"
)
# Each of these may become so many Python objects, even on the meta device.
_COUNTS = re.compile(r".*(layers|n_layer|depth|blocks|experts)")
_MAX_COUNT = 16384  # the most that a known family has
_OTHER_EXPERTS = re.compile(r"vision|visual|audio|talker|attention|attn")


class Experts(NamedTuple):
    number: int
    hidden: int
    intermediate: int
    gated: bool
    bias: bool
    interleaved: bool
    transposed: bool


class Built(NamedTuple):
    layers: dict[Experts, list[int]]
    """The numbers of the layers of each shape."""
    config: dict[str, Any]
    """The language model's, with transformers' defaults."""


def build_experts(*configs: dict[str, Any]) -> Built | None:
    """From the first of `configs` that transformers knows.

    None without transformers, or unless the model has stacked experts. Raises `ValueError` if
    transformers refuses the config.
    """
    configs = tuple(config for config in configs if isinstance(config.get("model_type"), str))
    if not configs or importlib.util.find_spec("transformers") is None:
        return None
    try:
        return next(filter(None, map(_build, configs)), None)
    except Exception as error:  # each model's own code runs, and may raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"transformers cannot build this model ({cause:.200})") from None


def _build(fields: dict[str, Any]) -> Built | None:
    from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoModel

    family = fields["model_type"]
    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in MODEL_MAPPING:
        return None
    config = CONFIG_MAPPING[family].from_dict(_for_shapes(fields))
    if "expert" not in str(config.to_dict()):
        return None
    from_config: Any = AutoModel.from_config
    with torch.device("meta"):
        model = from_config(config, trust_remote_code=False, attn_implementation="eager")
    layers: dict[Experts, list[int]] = {}
    for name, module in model.named_modules():
        place = re.fullmatch(r"\D*(\d+)\.(.*\.)?experts", name)
        if place and not _OTHER_EXPERTS.search(name) and (experts := _experts(module)):
            layers.setdefault(experts, []).append(int(place[1]))
    return Built(layers, config.get_text_config().to_dict()) if layers else None


def _for_shapes(value: Any) -> Any:
    match value:
        case {"__float__": str(name)}:  # how transformers saves an infinity
            return float(name)
        case dict():
            for field, count in value.items():
                if _COUNTS.fullmatch(field) and type(count) in (int, float) and count > _MAX_COUNT:
                    raise ValueError(f"{field} is over {_MAX_COUNT}")
            return {k: _for_shapes(v) for k, v in value.items() if not _LEFT_OUT.fullmatch(k)}
        case list():
            return list(map(_for_shapes, value))
    return value


def _experts(module: torch.nn.Module) -> Experts | None:
    parameters = dict(module.named_parameters())
    stacks = [weights.shape for weights in parameters.values() if weights.ndim == 3]
    if len(stacks) != 2 or stacks[1][0] < 2:
        return None
    (_, up, hidden), (number, out, inner) = stacks
    # Older modules have no flags, but a gate shows which way round the weights are.
    transposed = getattr(module, "is_transposed", (up, hidden) == (inner, 2 * out))
    if transposed:
        up, hidden, out, inner = hidden, up, inner, out
    is_in_range = all(1 <= size <= MAX_SIZE for size in (hidden, inner))
    if out != hidden or up not in (inner, 2 * inner) or not is_in_range:
        raise ValueError(f"its experts' weights are {list(stacks[0])} and {list(stacks[1])}")
    bias = any(name.endswith("bias") for name in parameters)
    interleaved = not getattr(module, "is_concatenated", True)
    return Experts(number, hidden, inner, up != inner, bias, interleaved, transposed)
