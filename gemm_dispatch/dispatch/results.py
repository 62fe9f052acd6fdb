"""Allocates a plan's results."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gemm_dispatch.torch_versions import empty_on_current_card


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Each call gives what `torch.empty` would, in less of the host's time."""
    empty = functools.partial(torch.empty, size=shape, dtype=dtype, device=device)
    if device.type != "cuda" or empty_on_current_card is None:
        return empty
    sizes, card, current_card = tuple(shape), device.index, torch._C._cuda_getDevice
    strides: tuple[int, ...] = (1,) if sizes else ()
    for size in sizes[:0:-1]:
        strides = strides[0] * max(size, 1), *strides

    def allocate() -> Tensor:
        return empty_on_current_card(sizes, strides, dtype) if current_card() == card else empty()

    return allocate
