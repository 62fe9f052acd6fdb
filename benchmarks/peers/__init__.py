"""Other libraries' GEMMs and layers. They are optional, and none of their code is kept here."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from benchmarks.cases import Case
from benchmarks.entry import Entry, reason
from benchmarks.peers.deepgemm import DeepGemm, DeepGemmPrenorm
from benchmarks.peers.triton_kernels import TritonKernels
from benchmarks.peers.vllm import Vllm
from gemm_dispatch.tune.workloads.base import Operands


class Peer(Protocol):
    def entries(self, case: Case, first: Any) -> list[Entry]:
        """Its likeliest settings for `case`. The fastest of them counts."""


_PEERS: dict[str, Callable[[Path], Peer]] = {
    "deepgemm": DeepGemm,
    "vllm": Vllm,
    "triton_kernels": TritonKernels,
}
_PRENORM_PEERS: dict[str, Callable[[Path], Peer]] = {"deepgemm": DeepGemmPrenorm}
_MOE_BACKENDS = {"vllm": "triton", "deepgemm": "deep_gemm"}
"""vLLM's names for the layers' peers, where they differ."""
LAYER_PEERS = {
    "": ("vllm",),
    "fp8_block": ("deepgemm", "vllm", "humming"),
    "fp8": ("vllm", "humming"),
    "int8": ("vllm",),
    "int4_zp": ("marlin",),
    **dict.fromkeys(("int4", "mxfp4", "nvfp4"), ("marlin", "humming")),
    **dict.fromkeys(("int4_fp8", "mxfp4_fp8"), ("humming",)),
}
"""By format."""
_APART = "vLLM and --peers each bring a DeepGEMM, so layers and GEMMs need a command each"


def entries(name: str, folder: Path | None, case: Case, first: Operands) -> list[Entry]:
    if folder is None and not case.is_layer:
        raise ImportError("needs --peers, the folder that `python -m benchmarks fetch` fills")
    if not first.out.is_cuda:
        raise ValueError("needs a CUDA device")
    if folder is None or case.is_layer:
        if folder and str(folder.resolve()) in sys.path:
            raise ImportError(_APART)
        peer = _load(_installed_layer, _MOE_BACKENDS.get(name, name))
    else:
        known = _PRENORM_PEERS if case.suite == "prenorm" else _PEERS
        peer = _load(_fetched, known[name], folder.resolve())
    if isinstance(peer, str):
        raise ImportError(peer)
    return peer.entries(case, first)


@functools.cache
def _load(make: Callable[..., Peer], *arguments: object) -> Peer | str:
    """The peer, or why it does not import."""
    try:
        return make(*arguments)
    except Exception as error:
        return reason(error)


def _installed_layer(backend: str) -> Peer:
    peer: Peer = importlib.import_module("benchmarks.peers.vllm_layer").VllmLayer(backend)
    return peer


def _fetched(peer: Callable[[Path], Peer], folder: Path) -> Peer:
    if "vllm" in sys.modules:
        raise ImportError(_APART)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "cache" / "triton"))
    os.environ.setdefault("TRITON_STORE_BINARY_ONLY", "1")
    os.environ.setdefault("DG_JIT_CACHE_DIR", str(folder / "cache" / "deep_gemm"))
    return peer(folder)
