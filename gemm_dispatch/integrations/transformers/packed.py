"""How an experts module holds quantised weights: as ordinary parameters of its own.

The values keep the plain weights' name in another shape,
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

_SCALES_KEY = re.compile(r"(.*?)(w13|w2)_scales_(\w+)_(\d+)")


def experts_in(model: nn.Module) -> dict[str, Any]:
    return {
        path: module
        for path, module in model.named_modules()
        if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")
    }


def is_packed(experts: Any) -> bool:
    return "packed_layouts" in experts.__dict__


def layout_of(experts: Any, name: str) -> Layout:
    return Layout(*experts.packed_layouts[name])


def part_names(name: str, format: str, group_size: int) -> list[str]:
    # Only the values are named after the projection, or transformers would cut the others like it.
    short = "w2" if name == "down_proj" else "w13"
    return [
        name,
        *(f"{short}_{part.name}_{format}_{group_size}" for part in FORMATS[format].parts[1:]),
    ]


def formats_in(keys: Iterable[str]) -> dict[str, tuple[str, int]]:
    """The format and group size of each quantised layer in a state dict, by its keys' prefix."""
    matches = filter(None, map(_SCALES_KEY.fullmatch, keys))
    return {match[1]: (match[3], int(match[4])) for match in matches}


def pack(experts: Any, format: str, group_size: int | None) -> None:
    """Quantises plain experts in place."""
    for name in projection_names(experts):
        plain = plain_weights(experts, name)
        weights = quantize(plain, format, group_size=group_size)
        layout = Layout(format, weights.group_size, plain.shape[1], plain.shape[2])
        hold(experts, name, layout, as_stored(format, weights.parts))
    guard(experts)
    experts.register_forward_pre_hook(require_our_implementation)


def hold(experts: Any, name: str, layout: Layout, stored: Sequence[Tensor]) -> None:
    delattr(experts, name)
    for own_name, tensor in zip(part_names(name, *layout[:2]), stored, strict=True):
        setattr(experts, own_name, nn.Parameter(tensor, requires_grad=False))
    # A bare tuple, so that pickles name no class for it.
    vars(experts).setdefault("packed_layouts", {})[name] = tuple(layout)


def guard(experts: Any) -> None:
    experts.register_load_state_dict_pre_hook(require_same_format)


def packed_weights(experts: Any, hidden: Tensor) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Views of the parameters, standing for the dtype in which `hidden` is to be multiplied."""
    dtype, device = hidden.dtype, hidden.device.type
    if experts.has_bias:
        dtype = experts.down_proj_bias.dtype
    elif device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    first, second = projection_names(experts)
    return _viewed(experts, first, dtype), _viewed(experts, second, dtype)


def migrated(key: str, values: Tensor, scales: Tensor, layout: Layout) -> list[Tensor]:
    """The parameters for what 0.1.0 saved, whose format shows only in its dtypes and shapes."""
    fitting = [
        (format.name, size)
        for format in FORMATS.values()
        if values.dtype == format.values_dtype and scales.dtype in format.parts[1].dtypes
        for size in format.group_sizes
        if scales.shape[-1] == blocks(layout.k, size)
    ]
    if layout[:2] not in fitting:
        found = " or ".join(_described(*each) for each in fitting)
        raise _mismatch(key, found or "of another size or format", layout)
    return as_stored(layout.format, (values, scales))


# Pickled models name the two hooks below.
def require_our_implementation(experts: Any, inputs: object) -> None:
    if (chosen := experts.config._experts_implementation) != IMPLEMENTATION:
        raise ValueError(
            f"experts from quantize_experts need experts_implementation={IMPLEMENTATION!r}, "
            f"got {chosen!r}"
        )


def require_same_format(experts: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Runs before a state dict is loaded, and brings one of 0.1.0 up to date."""
    saved = formats_in(key for key in state if key.startswith(prefix)).get(prefix)
    for name in projection_names(experts):
        key, layout = prefix + name, layout_of(experts, name)
        if saved not in (None, layout[:2]):
            raise _mismatch(key, _described(*saved), layout)
        if key in state and state[key].dtype != WORD:
            raise _mismatch(key, str(state[key].dtype), layout)
        if f"{key}.values" in state and f"{key}.scales" in state:
            old = state.pop(f"{key}.values"), state.pop(f"{key}.scales")
            state[key], state[prefix + part_names(name, *layout[:2])[1]] = migrated(
                key, *old, layout
            )


def _viewed(experts: Any, name: str, dtype: torch.dtype) -> QuantizedTensor:
    layout = layout_of(experts, name)
    return viewed([getattr(experts, own) for own in part_names(name, *layout[:2])], layout, dtype)


def _described(format: str, group_size: int) -> str:
    return FORMATS[format].label(group_size) if format in FORMATS else format


def _mismatch(key: str, found: str, layout: Layout) -> RuntimeError:
    return RuntimeError(
        f"{key} is {found} in the state dict, but {_described(*layout[:2])} in the model"
    )
