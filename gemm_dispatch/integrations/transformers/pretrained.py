"""Carries quantised experts through `save_pretrained` and `from_pretrained`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemm_dispatch.integrations.transformers import packed
from gemm_dispatch.integrations.transformers.layer import IMPLEMENTATION, projection_names


def mark_configs(model: nn.Module) -> None:
    """Makes a saved `model` ask for `Loader`, and fail to load where that is not registered."""
    layers = list(filter(packed.is_packed, packed.experts_in(model).values()))
    formats = {packed.layout_of(experts, "down_proj")[:2] for experts in layers}
    for owner in [model, *layers] if isinstance(model, PreTrainedModel) else layers:
        earlier = dict(getattr(owner.config, "quantization_config", None) or {})
        if earlier.get("quant_method", IMPLEMENTATION) != IMPLEMENTATION:
            vars(model)["save_pretrained"] = _refuse_to_save
            continue
        every = formats | {(f["format"], f["group_size"]) for f in earlier.get("formats", ())}
        owner.config.quantization_config = {
            "quant_method": IMPLEMENTATION,
            "formats": [{"format": format, "group_size": size} for format, size in sorted(every)],
        }
        # transformers only warns of a quant_method that it does not know, but this it refuses.
        owner.config.experts_implementation = IMPLEMENTATION


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError(
        "transformers loads a model with one quantisation method, and this one has another "
        "besides quantize_experts; save its state_dict instead"
    )


class Config(QuantizationConfigMixin):
    """`formats` informs tools that read no weights. Each layer's own is in its keys."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class Loader(HfQuantizer):
    """Gives the experts that a checkpoint holds quantised the parameters to load them into."""

    requires_calibration = True  # which is how transformers says "only from a checkpoint"

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # Or transformers would leave each tensor that it renames in the checkpoint's dtype.
        self.pre_quantized = False
        saved = _saved_formats(model, kwargs["checkpoint_files"])
        self._shapes: dict[str, Sequence[int]] = {}
        for path, experts in packed.experts_in(model).items():
            names = list(projection_names(experts))
            if path in saved:
                format, group_size = saved[path]
                packed.pack(experts, format, group_size or None)
                experts._is_hf_initialized = True
                names = [
                    own for name in names for own in packed.part_names(name, format, group_size)
                ]
            self._shapes |= {f"{path}.{name}": getattr(experts, name).shape for name in names}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # Under a quantiser, transformers fills in what is missing and may not compare shapes.
        for key, shape in self._shapes.items():
            loaded = model.get_parameter(key)
            if not loaded.is_meta and not getattr(loaded, "_is_hf_initialized", False):
                raise ValueError(f"the checkpoint lacks {key}")
            if loaded.shape != shape:
                raise ValueError(f"{key} must have shape {list(shape)}, got {list(loaded.shape)}")
        # As `quantize_experts` leaves it. With a quantiser it would refuse `half` and `float`.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call, unused-ignore]
        mark_configs(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False


def _saved_formats(model: Any, files: Sequence[str] | None) -> dict[str, tuple[str, int]]:
    """`packed.formats_in` the checkpoint, by the paths that `model` gives its layers."""
    if not files:
        raise ValueError("quantised experts load from a folder, or through load_state_dict")
    keys: list[str] = []
    for file in files:
        with safe_open(file, framework="pt") as tensors:
            keys += tensors.keys()
    saved, first = packed.formats_in(keys), Path(files[0])
    is_beside_shards = first.with_name(SAFE_WEIGHTS_INDEX_NAME).exists()
    if not saved and first.name == SAFE_WEIGHTS_NAME and is_beside_shards:
        raise ValueError(
            f"{first} is left from before the model was quantised and saved in shards, and "
            "transformers would load it instead of them; remove it"
        )

    renamings = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)]
    own_keys, formats = model.state_dict(), {}
    for prefix, format in saved.items():
        # The layer's place shows by a key that the plain model has too.
        for candidates in (renamings, []):
            key, _ = rename_source_key(
                f"{prefix}down_proj", candidates, [], model.base_model_prefix, own_keys
            )
            if key in own_keys:
                formats[key.removesuffix(".down_proj")] = format
                break
    return formats


register_quantization_config(IMPLEMENTATION)(Config)
register_quantizer(IMPLEMENTATION)(Loader)
