"""Other libraries' GEMMs and layers. They are optional, and none of their code is kept here."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from benchmarks.cases import Case
from benchmarks.entry import Entry, reason
from benchmarks.peers.deepgemm import DeepGemm, DeepGemmPrenorm
from benchmarks.peers.sglang import SglangLayer
from benchmarks.peers.triton_kernels import TritonKernels, TritonKernelsLayer
from benchmarks.peers.vllm import Vllm, VllmLayer
from gemm_dispatch.tune.workloads.base import Operands


class Peer(Protocol):
    def entries(self, case: Case, first: Any) -> list[Entry]:
        """Its likeliest settings for `case`. The fastest of them counts."""


_PEERS: dict[str, Callable[[Path], Peer]] = {
    "deepgemm": DeepGemm,
    "vllm": Vllm,
    "triton_kernels": TritonKernels,
}
_LAYER_PEERS: dict[str, Callable[[Path], Peer]] = {
    "vllm": VllmLayer,
    "sglang": SglangLayer,
    "triton_kernels": TritonKernelsLayer,
}
_PRENORM_PEERS: dict[str, Callable[[Path], Peer]] = {"deepgemm": DeepGemmPrenorm}


def entries(name: str, folder: Path | None, case: Case, first: Operands) -> list[Entry]:
    if folder is None:
        raise ImportError("needs --peers, the folder that `python -m benchmarks fetch` fills")
    if not first.out.is_cuda:
        raise ValueError("needs a CUDA device")
    known = _LAYER_PEERS if case.is_layer else _PRENORM_PEERS if case.suite == "prenorm" else _PEERS
    peer = _load(known[name], folder.resolve())
    if isinstance(peer, str):
        raise ImportError(peer)
    return peer.entries(case, first)


@functools.cache
def _load(peer: Callable[[Path], Peer], folder: Path) -> Peer | str:
    """The peer, or why it does not import."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "cache" / "triton"))
    os.environ.setdefault("TRITON_STORE_BINARY_ONLY", "1")
    os.environ.setdefault("DG_JIT_CACHE_DIR", str(folder / "cache" / "deep_gemm"))
    try:
        return peer(folder)
    except Exception as error:
        return reason(error)
