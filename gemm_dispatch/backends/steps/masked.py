"""The activation between a masked layer's GEMMs."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.activations import Activation
from gemm_dispatch.backends.native.extension import kernels, why_no_steps
from gemm_dispatch.backends.native.launch import address, on_card
from gemm_dispatch.backends.native.shapes import native_activation, native_dtype
from gemm_dispatch.backends.steps.in_torch import activate_widely
from gemm_dispatch.backends.steps.quantize import STEP_DTYPES, device_counts
from gemm_dispatch.problem import Device


def activate_masked(projected: Tensor, counts: Tensor, activation: Activation) -> Tensor:
    """`projected` is `[E, M, 2I]` as torch allocates it. Rows past a count may hold anything."""
    (buffers, capacity, width), dtype = projected.shape, projected.dtype
    activated = projected.new_empty(size=(buffers, capacity, width // activation.width))
    device = Device.of(projected.device)
    if not activated.numel():
        return activated
    if dtype not in STEP_DTYPES or why_no_steps(device):
        wide = activate_widely(activation, projected.flatten(0, 1), settings.is_batch_invariant())
        return activated.copy_(wide.view(activated.shape))
    valid = device_counts(counts, projected)
    stream = torch._C._cuda_getCurrentRawStream(device.handle.index)
    launch = _plan(device, dtype, activation, activated.shape, valid is not None)
    launch(stream, projected.data_ptr(), address(valid), activated.data_ptr())
    return activated


@functools.lru_cache(256)
def _plan(
    device: Device, dtype: torch.dtype, activation: Activation, shape: torch.Size, is_masked: bool
) -> Callable[..., None]:
    buffers, capacity, cols = shape
    sizes = buffers * capacity, capacity if is_masked else 1, cols
    plan = on_card(device, kernels().plan_activate)
    card = device.handle.index
    return on_card(device, plan(card, native_dtype(dtype), *sizes, native_activation(activation)))
