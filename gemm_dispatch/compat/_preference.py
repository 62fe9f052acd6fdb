"""Runs an op on the backend that a module stands for or, with a warning, on the usual choice."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.dispatch.resolver import Refusal
from gemm_dispatch.dispatch.steering import backend_named
from gemm_dispatch.problem import Device
from gemm_dispatch.torch_versions import outside_old_compilers

_warned: set[tuple[str, str, torch.device]] = set()


@outside_old_compilers
def run_preferring(backend: str, op: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    reason = _missing(backend, x.device) if isinstance(x, Tensor) else None
    if reason is None:
        try:
            return op(x, *args, backend=backend)
        except Refusal as refusal:
            reason = str(refusal)
    result = op(x, *args)
    if (occasion := (backend, op.__name__, x.device)) not in _warned:
        _warned.add(occasion)
        message = f"gemm_dispatch.compat is choosing another backend for {op.__name__}: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return result


@functools.cache
def _missing(backend: str, device: torch.device) -> str | None:
    reason = backend_named(backend).missing(Device.of(device))
    return reason and f"backend {backend!r} does not run on {device}: {reason}"
