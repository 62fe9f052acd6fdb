"""Launches the extension's plans on the current stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gemm_dispatch.problem import Array, Device

_Result = TypeVar("_Result")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def addresses(array: Array) -> tuple[int, int]:
    """Of its values and of its scales."""
    if isinstance(array, Tensor):
        return array.data_ptr(), 0
    return array.values.data_ptr(), address(array.scales)


def weights_addresses(array: Array) -> tuple[int, int, int]:
    """Those, and that of any third part."""
    if isinstance(array, Tensor):
        return array.data_ptr(), 0, 0
    values, scales, extras = array
    return values.data_ptr(), address(scales), extras[0].data_ptr() if extras else 0


def launcher(plan: Any, device: Device, operands: str) -> Callable[..., None]:
    """Launches `plan`, with scratch of its own, on an address for each name in `operands`."""
    card = device.handle.index
    native, scratch_bytes = plan.launcher(card, operands.split()), plan.scratch_bytes
    # The public spellings of these build Python objects that cost more than the launch.
    current_stream = torch._C._cuda_getCurrentRawStream
    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete

    def launch(*addresses: int) -> None:
        stream = current_stream(card)
        scratch = allocate(scratch_bytes, stream) if scratch_bytes else 0
        try:
            native(stream, scratch, *addresses)
        finally:
            if scratch:
                free(scratch)  # only later work on this stream can be given it

    return launch


def on_card(device: Device, function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`function`, run with `device` current. Plans are made and launched only so."""
    if not device.is_cuda:
        return function
    card, current_card = device.handle.index, torch._C._cuda_getDevice

    def run(*arguments: Any) -> _Result:
        if current_card() == card:
            return function(*arguments)
        with torch.cuda.device(card):
            return function(*arguments)

    return run
