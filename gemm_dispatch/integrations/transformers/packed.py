"""How a module holds quantised weights: as ordinary parameters of its own.

Experts' values keep the plain weights' name in another shape,
so a plain model refuses them. The scales' name states the format.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.integrations.transformers.layer import (
    IMPLEMENTATION,
    plain_weights,
    projection_names,
)
from gemm_dispatch.quant.storage import WORD, Layout, as_stored, viewed
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.quant.weights import quantize

LINEAR = "packed_weight"
"""What a `PackedLinear` calls its values."""

_SHORT_NAMES = {"gate_up_proj": "w13", "up_proj": "w13", "down_proj": "w2", LINEAR: "w"}
_RELEASED = {"fp8_block": (128,), "int8": (0,), "int4": (128, 64, 32), "mxfp4": (32,)}
_SCALES_KEY = re.compile(r"(.*\.|)(w13|w2|w)_scales_(\w+)_(\d+)")


def is_swappable(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def experts_in(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if is_swappable(module)}


def is_packed(experts: Any) -> bool:
    return "packed_layouts" in experts.__dict__


def layout_of(experts: Any, name: str) -> Layout:
    return Layout(*experts.packed_layouts[name])


def part_names(name: str, format: str, group_size: int) -> list[str]:
    # Only the values are named after the projection, or transformers would cut the others like it.
    short = _SHORT_NAMES[name]
    return [
        name,
        *(f"{short}_{part.name}_{format}_{group_size}" for part in FORMATS[format].parts[1:]),
    ]


def names_of(module: Any, name: str) -> list[str]:
    """Those of the parameters that hold a projection, packed or not."""
    return part_names(name, *layout_of(module, name)[:2]) if is_packed(module) else [name]


def formats_in(keys: Iterable[str]) -> dict[str, dict[str, tuple[str, int]]]:
    """A state dict's formats and group sizes, by their module's prefix and then by projection."""
    found: dict[str, dict[str, tuple[str, int]]] = {}
    for match in filter(None, map(_SCALES_KEY.fullmatch, keys)):
        names = (name for name, short in _SHORT_NAMES.items() if short == match[2])
        found.setdefault(match[1], {}).update(dict.fromkeys(names, (match[3], int(match[4]))))
    return found


def pack(experts: Any, format: str, group_size: int) -> None:
    """Quantises plain experts in place."""
    for name in projection_names(experts):
        plain = plain_weights(experts, name)
        weights = quantize(plain, format, group_size=group_size)
        layout = Layout(format, group_size, plain.shape[1], plain.shape[2])
        hold(experts, name, layout, as_stored(format, weights.parts))
    guard(experts)


def padded_width(experts: Any, format: str) -> int:
    """Of plain experts, once `join_experts` has joined a gate and an up in that format."""
    block = FORMATS[format].block_rows
    return block * blocks(plain_weights(experts, "down_proj").shape[2], block)


def reserve_experts(
    experts: Any, w13: tuple[str, int], w2: tuple[str, int], *, is_padded: bool
) -> None:
    """As `reserve`, for plain experts. Each projection has a format and a group size."""
    (first, second), dtype = projection_names(experts), experts.down_proj.dtype
    count, hidden, width = plain_weights(experts, second).shape
    width = padded_width(experts, w13[0]) if is_padded else width
    reserve(experts, first, Layout(*w13, (1 + experts.has_gate) * width, hidden), dtype, count)
    reserve(experts, second, Layout(*w2, hidden, width), dtype, count)
    guard(experts)


def reserve(module: Any, name: str, layout: Layout, dtype: torch.dtype, *count: int) -> None:
    """Gives a model of that dtype the parameters to load into, on the meta device."""
    nothing = torch.empty(0, layout.n, layout.k, dtype=dtype, device="cpu")
    parts = quantize(nothing, layout.format, group_size=layout.group_size).parts
    stored = [
        torch.empty(*count, *own.shape[1:], dtype=own.dtype, device="meta")
        for own in as_stored(layout.format, parts)
    ]
    if FORMATS[layout.format].casts_scales:  # in fp32 too, which holds any checkpoint's
        stored[1] = stored[1].to(torch.float32 if dtype == torch.float64 else dtype)
    hold(module, name, layout, stored)
    module._is_hf_initialized = True


def hold(module: Any, name: str, layout: Layout, stored: Sequence[Tensor]) -> None:
    if name != LINEAR:
        delattr(module, name)
    for own_name, tensor in zip(part_names(name, *layout[:2]), stored, strict=True):
        setattr(module, own_name, nn.Parameter(tensor, requires_grad=False))
    # A bare tuple, so that pickles name no class for it.
    vars(module).setdefault("packed_layouts", {})[name] = tuple(layout)


def guard(experts: Any) -> None:
    experts.register_load_state_dict_pre_hook(require_same_format)
    experts.register_forward_pre_hook(require_our_implementation)


def held(module: Any, name: str, dtype: torch.dtype) -> QuantizedTensor:
    layout = layout_of(module, name)
    return viewed([getattr(module, own) for own in part_names(name, *layout[:2])], layout, dtype)


def working_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast else x.dtype


def packed_weights(experts: Any, hidden: Tensor) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Views of the parameters, standing for the dtype in which `hidden` is to be multiplied."""
    dtype = experts.down_proj_bias.dtype if experts.has_bias else working_dtype(hidden)
    first, second = projection_names(experts)
    return held(experts, first, dtype), held(experts, second, dtype)


def migrated(key: str, values: Tensor, scales: Tensor, layout: Layout) -> list[Tensor]:
    """The parameters for what 0.1.0 saved, whose format shows only in its dtypes and shapes."""
    fitting = [
        (name, size)
        for name, sizes in _RELEASED.items()
        if values.dtype == FORMATS[name].values_dtype
        and scales.dtype in FORMATS[name].parts[1].dtypes
        for size in sizes
        if scales.shape[-1] == blocks(layout.k, size)
    ]
    if layout[:2] not in fitting:
        found = " or ".join(described(*each) for each in fitting)
        raise _mismatch(key, found or "of another size or format", layout)
    return as_stored(layout.format, (values, scales))


# Pickled models name the two hooks below.
def require_our_implementation(experts: Any, inputs: object) -> None:
    if (chosen := experts.config._experts_implementation) != IMPLEMENTATION:
        raise ValueError(
            f"packed experts need experts_implementation={IMPLEMENTATION!r}, got {chosen!r}"
        )


def require_same_format(module: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Runs before a state dict is loaded, and brings one of 0.1.0 up to date."""
    saved = formats_in(key for key in state if key.startswith(prefix)).get(prefix, {})
    for name in module.packed_layouts:
        key, layout = prefix + name, layout_of(module, name)
        if saved.get(name) not in (None, layout[:2]):
            raise _mismatch(key, described(*saved[name]), layout)
        if key in state and state[key].dtype != WORD:
            raise _mismatch(key, str(state[key].dtype), layout)
        if f"{key}.values" in state and f"{key}.scales" in state:
            old = state.pop(f"{key}.values"), state.pop(f"{key}.scales")
            state[key], state[prefix + part_names(name, *layout[:2])[1]] = migrated(
                key, *old, layout
            )


def described(format: str, group_size: int) -> str:
    return FORMATS[format].label(group_size) if format in FORMATS else format


def _mismatch(key: str, found: str, layout: Layout) -> RuntimeError:
    return RuntimeError(
        f"{key} is {found} in the state dict, but {described(*layout[:2])} in the model"
    )
