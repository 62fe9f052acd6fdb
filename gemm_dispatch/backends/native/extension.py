"""Loads the compiled kernels, or knows why there are none."""

from __future__ import annotations

import functools
import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gemm_dispatch.problem import Device

_BUILD_RECORD = Path(__file__).parents[2] / "_build.json"
_REINSTALL = (
    "reinstall with this card in TORCH_CUDA_ARCH_LIST, and with pip's --no-cache-dir or uv's "
    "--no-cache, or they reuse the wheel that they built"
)


@functools.cache
def build_record() -> dict[str, Any]:
    """What `setup.py` found and built."""
    if not _BUILD_RECORD.exists():
        return {"skipped": "this source tree was never installed; run `pip install -e .`"}
    return dict(json.loads(_BUILD_RECORD.read_text()))


@functools.cache
def _import() -> ModuleType | str:
    try:
        module = importlib.import_module("gemm_dispatch._kernels")
    except ModuleNotFoundError as error:
        return f"no kernels were built: {build_record().get('skipped', error)}"
    module.use_allocator(_release_cached_memory, torch.cuda.OutOfMemoryError)
    return module


def _release_cached_memory() -> None:
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()


def _load() -> ModuleType | str:
    try:
        return _import()
    except ImportError as error:  # not remembered, since it may pass
        return f"cannot load kernels: {error}"


def kernels() -> ModuleType:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return loaded


def why_no_kernels(device: Device) -> str | None:
    """Why no compiled kernel can run on `device`, or None if they can."""
    if isinstance(loaded := _load(), str):
        return loaded
    if not device.is_cuda:
        return f"needs a CUDA device, not {device.handle.type}"
    return why_not_loaded("why_not_runnable", device)


def why_not_loaded(probe: str, device: Device) -> str | None:
    """The same for the kernels that one of the extension's probes stands for."""
    if not hasattr(kernels(), probe):
        return f"left out of this build; {_REINSTALL}"
    if not (failure := _lasting_failure(probe, device)):
        return None
    built = ", ".join(build_record().get("architectures", ["another machine"]))
    return f"its kernels, built for {built}, do not run on {device.name} ({failure}); {_REINSTALL}"


@functools.cache
def _lasting_failure(probe: str, device: Device) -> str:
    """A passing one, such as a full card, raises, and so is not remembered."""
    with torch.cuda.device(device.handle):
        return str(getattr(kernels(), probe)(device.handle.index))


def why_no_steps(device: Device) -> str | None:
    """The same for the kernels that route, quantise, and run between a layer's GEMMs."""
    if reason := why_no_kernels(device):
        return reason
    return None if hasattr(kernels(), "plan_sort") else "a CoreX build has only the GEMM kernels"


def needs_capability(backend: str, least: tuple[int, int], device: Device) -> str | None:
    """Why a backend that is built only from some compute capability on cannot run on `device`."""
    if reason := why_no_kernels(device):
        return reason
    if device.capability < least:
        return wrong_capability(least, device)
    return why_not_loaded(f"why_no_{backend}", device)


def wrong_capability(needed: tuple[int, int], device: Device) -> str:
    return "needs compute capability {}.{}, and {} has {}.{}".format(
        *needed, device.name, *device.capability
    )
