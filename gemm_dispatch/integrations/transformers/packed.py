"""How an experts module holds quantised weights: as ordinary parameters of its own.

They are contiguous, and integers wherever a cast would spoil them, so whatever moves or stores
tensors needs to know nothing of them. The values keep the plain weights' name in another shape,
so a plain model refuses them. The scales' name states the format.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.integrations.transformers.layer import (
    IMPLEMENTATION,
    plain_weights,
    projection_names,
)
from gemm_dispatch.problem import VECTOR_BYTES, Quantization
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.quant.weights import quantize

_WORD = torch.int32
_SCALES_KEY = re.compile(r"(.*?)(w13|w2)_scales_(\w+)_(\d+)")


class Layout(NamedTuple):
    """What a projection's tensors do not say of themselves."""

    format: str
    group_size: int
    n: int
    k: int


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


def scales_name(name: str, format: str, group_size: int) -> str:
    # Not after the projection, or transformers would cut the scales like it when it saves them.
    return f"{'w2' if name == 'down_proj' else 'w13'}_scales_{format}_{group_size}"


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
        hold(experts, name, layout, *as_stored(format, weights.values, weights.scales))
    guard(experts)
    experts.register_forward_pre_hook(require_our_implementation)


def hold(experts: Any, name: str, layout: Layout, values: Tensor, scales: Tensor) -> None:
    delattr(experts, name)
    for own_name, tensor in ((name, values), (scales_name(name, *layout[:2]), scales)):
        setattr(experts, own_name, nn.Parameter(tensor, requires_grad=False))
    # A bare tuple, so that pickles name no class for it.
    vars(experts).setdefault("packed_layouts", {})[name] = tuple(layout)


def guard(experts: Any) -> None:
    experts.register_load_state_dict_pre_hook(require_same_format)


def as_stored(format: str, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The parameters for values and scales from `quantize`."""
    spec = FORMATS[format]
    words = _padded(values.view(torch.uint8), _WORD.itemsize).view(_WORD)
    if spec.bits == 4:
        scales = _padded(scales.mT, VECTOR_BYTES // scales.element_size())
    elif scales.dtype == torch.float32:
        scales = scales.contiguous().view(_WORD)
    return words, scales


def packed_weights(experts: Any, hidden: Tensor) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Views of the parameters, standing for the dtype in which `hidden` is to be multiplied."""
    dtype, device = hidden.dtype, hidden.device.type
    if experts.has_bias:
        dtype = experts.down_proj_bias.dtype
    elif device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    first, second = projection_names(experts)
    return _viewed(experts, first, dtype), _viewed(experts, second, dtype)


def migrated(key: str, values: Tensor, scales: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The parameters for what 0.1.0 saved, whose format shows only in its dtypes and shapes."""
    fitting = [
        (format.name, size)
        for format in FORMATS.values()
        if values.dtype == format.values_dtype and scales.dtype in format.scales_dtypes
        for size in format.group_sizes
        if scales.shape[-1] == blocks(layout.k, size)
    ]
    if layout[:2] not in fitting:
        found = " or ".join(_described(*each) for each in fitting)
        raise _mismatch(key, found or "of another size or format", layout)
    return as_stored(layout.format, values, scales)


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
        if key in state and state[key].dtype != _WORD:
            raise _mismatch(key, str(state[key].dtype), layout)
        if f"{key}.values" in state and f"{key}.scales" in state:
            old = state.pop(f"{key}.values"), state.pop(f"{key}.scales")
            state[key], state[prefix + scales_name(name, *layout[:2])] = migrated(key, *old, layout)


def _viewed(experts: Any, name: str, dtype: torch.dtype) -> QuantizedTensor:
    format, group_size, n, k = experts.packed_layouts[name]
    spec = FORMATS[format]
    values = getattr(experts, name).view(spec.values_dtype)
    scales = getattr(experts, scales_name(name, format, group_size))
    if spec.bits == 4:
        scales = _unpadded(scales, n).mT
    else:
        values, scales = _unpadded(values, k), scales.view(torch.float32)
    return QuantizedTensor(format, values, scales, (n, k), dtype, group_size, spec.block_rows)


def _padded(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return (pad(tensor, (0, missing)) if missing else tensor).contiguous()


def _unpadded(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else tensor[..., :size]


def _described(format: str, group_size: int) -> str:
    return str(Quantization(format, group_size, None))


def _mismatch(key: str, found: str, layout: Layout) -> RuntimeError:
    return RuntimeError(
        f"{key} is {found} in the state dict, but {_described(*layout[:2])} in the model"
    )
