"""Carries quantised experts through `save_pretrained` and `from_pretrained`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.integrations.transformers import packed
from gemm_dispatch.integrations.transformers.adapted import adapt
from gemm_dispatch.integrations.transformers.checkpoint import Header, read_headers
from gemm_dispatch.integrations.transformers.layer import IMPLEMENTATION, projection_names
from gemm_dispatch.integrations.transformers.linear import PackedLinear
from gemm_dispatch.quant.storage import Layout

Formats = Mapping[str, tuple[str, int]]
_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def mark_configs(model: nn.Module) -> None:
    """Makes a saved `model` ask for `Loader`, and fail to load where that is not registered."""
    layers = list(filter(packed.is_packed, packed.experts_in(model).values()))
    formats = {layout[:2] for experts in layers for layout in experts.packed_layouts.values()}
    owners = layers
    if isinstance(model, PreTrainedModel):
        owners = [model, *layers]
        vars(model)["_weight_conversions"] = []  # saving would undo these, as on plain weights
    for owner in owners:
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
    """Gives the modules that a checkpoint holds packed the parameters to load them into."""

    requires_calibration = True  # which is how transformers says "only from a checkpoint"

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # Or transformers would leave each tensor that it renames in the checkpoint's dtype.
        self.pre_quantized = False
        if not kwargs["checkpoint_files"]:
            raise ValueError("quantised experts load from a folder, or through load_state_dict")
        adapt(model)
        self._prepare(model, kwargs["checkpoint_files"])
        self._shapes = {key: tensor.shape for key, tensor in model.named_parameters()}

    def _prepare(self, model: Any, files: list[str]) -> None:
        headers = read_headers(files)
        saved, first = packed.formats_in(headers), Path(files[0])
        is_beside_shards = first.with_name(SAFE_WEIGHTS_INDEX_NAME).exists()
        if not saved and first.name == SAFE_WEIGHTS_NAME and is_beside_shards:
            raise ValueError(
                f"{first} is left from before the model was quantised and saved in shards, and "
                "transformers would load it instead of them; remove it"
            )
        for key in headers:
            if key.endswith(f".{packed.LINEAR}") and key.removesuffix(packed.LINEAR) not in saved:
                raise ValueError(f"the checkpoint lacks scales for {key}")
        for path, prefix in _paths(model, saved).items():
            _reserve(model, path, prefix, saved[prefix], headers)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # Under a quantiser, transformers fills in what is missing and may not compare shapes.
        for key, shape in self._shapes.items():
            loaded, owner = model.get_parameter(key), model.get_submodule(key.rpartition(".")[0])
            is_loaded = loaded.is_meta or getattr(loaded, "_is_hf_initialized", False)
            if not is_loaded and (packed.is_swappable(owner) or packed.is_packed(owner)):
                raise ValueError(f"the checkpoint lacks {key}")
            if loaded.shape != shape:
                raise ValueError(f"{key} must have shape {list(shape)}, got {list(loaded.shape)}")
        # As `quantize_experts` leaves it. With a quantiser it would refuse `half` and `float`.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call, unused-ignore]
        if any(map(packed.is_packed, model.modules())):
            mark_configs(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False


def _paths(model: Any, saved: Mapping[str, Formats]) -> dict[str, str]:
    """The prefixes in the checkpoint, by the paths that `model` gives their modules."""
    renamings = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)]
    own_keys, paths = model.state_dict(), {}
    for prefix, formats in saved.items():
        # The module's place shows by a key that the plain model has too.
        name = "weight" if packed.LINEAR in formats else "down_proj"
        for candidates in (renamings, []):
            key, _ = rename_source_key(
                prefix + name, candidates, [], model.base_model_prefix, own_keys
            )
            if key in own_keys:
                paths[key.removesuffix(f".{name}")] = prefix
                break
    return paths


def _reserve(
    model: Any, path: str, prefix: str, formats: Formats, headers: Mapping[str, Header]
) -> None:
    if unknown := {format for format, _ in formats.values()} - FORMATS.keys():
        raise ValueError(f"{path} is saved as {min(unknown)}, which this gemm_dispatch lacks")
    module = model.get_submodule(path)
    if packed.LINEAR in formats:
        dtype, layout = module.weight.dtype, Layout(*formats[packed.LINEAR], *module.weight.shape)
        model.set_submodule(path, module := PackedLinear(module))
        packed.reserve(module, packed.LINEAR, layout, dtype)
    else:
        (first, second), dtype = projection_names(module), module.down_proj.dtype
        if first not in formats or second not in formats:
            raise ValueError(f"the checkpoint lacks scales for {path}")
        # `load_model` pads a gate and an up that were published with blocks of their own.
        width, values = packed.padded_width(module, formats[first][0]), headers.get(prefix + first)
        is_padded = values is not None and values.shape[1:2] == [2 * width]
        packed.reserve_experts(module, formats[first], formats[second], is_padded=is_padded)
        # If only a section of the config was marked, the rest has overruled its implementation.
        if module.config is not model.config:
            module.config._experts_implementation = IMPLEMENTATION
    for name in module.packed_layouts:
        scales = packed.names_of(module, name)[1]
        if dtype.itemsize > 2 and (half := _HALF_DTYPES.get(headers[prefix + scales].dtype)):
            getattr(module, scales).data = getattr(module, scales).to(half)


register_quantization_config(IMPLEMENTATION)(Config)
register_quantizer(IMPLEMENTATION)(Loader)
