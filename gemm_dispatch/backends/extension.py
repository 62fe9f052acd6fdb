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

_BUILD_RECORD = Path(__file__).parent.parent / "_build.json"


@functools.cache
def build_record() -> dict[str, Any]:
    """What `setup.py` found and built."""
    if not _BUILD_RECORD.exists():
        return {"skipped": "this source tree was never installed; run `pip install -e .`"}
    return dict(json.loads(_BUILD_RECORD.read_text()))


@functools.cache
def _load() -> ModuleType | str:
    try:
        return importlib.import_module("gemm_dispatch._kernels")
    except ImportError as error:
        skipped = build_record().get("skipped")
        return f"no kernels were built: {skipped}" if skipped else f"cannot load kernels: {error}"


def kernels() -> ModuleType:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return loaded


@functools.cache
def why_no_kernels(device: Device) -> str | None:
    """Why no compiled kernel can run on `device`, or None if they can."""
    loaded = _load()
    if isinstance(loaded, str):
        return loaded
    if not device.is_cuda:
        return f"needs a CUDA device, not {device.handle.type}"
    with torch.cuda.device(device.handle):
        failure = loaded.why_not_runnable(device.handle.index)
    if not failure:
        return None
    built = ", ".join(build_record().get("architectures", ["another machine"]))
    return f"the kernels, built for {built}, do not run on {device.name} ({failure}); reinstall"


def why_no_steps(device: Device) -> str | None:
    """The same for the kernels that route, quantise, and run between a layer's GEMMs."""
    if reason := why_no_kernels(device):
        return reason
    return None if hasattr(kernels(), "plan_sort") else "a CoreX build has only the GEMM kernels"
