"""Who runs on a case, and on which inputs."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from benchmarks import contestants, masked, peers
from benchmarks.cases import IDENTICAL, ONE_RANK, Case
from benchmarks.entry import Entry, quantized
from benchmarks.peers.checkpoint import share_global_scale
from benchmarks.records import CANDIDATE, CONTESTANTS, INVARIANT, OURS, PEERS
from gemm_dispatch.dispatch.table_key import AnyKey
from gemm_dispatch.tune.search import PLAUSIBLE
from gemm_dispatch.tune.workloads import workload_for
from gemm_dispatch.tune.workloads.base import CACHES_PER_LAP, Operands, Workload, calls_to_flush
from gemm_dispatch.tune.workloads.gemm import GemmOperands
from gemm_dispatch.tune.workloads.layer import LayerWorkload
from gemm_dispatch.tune.workloads.routing import sample_ids

MIN_ROUTINGS = 3
_GPU_CACHES = 40
"""Enough that no call repeats in a lap: what a streaming kernel prefetched would still be in L2."""
_SHARED_TOKENS = 16
"""The least that the routings of a heat of layers have together."""

Contestant = Callable[[Case, Any], list[Entry]]
"""Takes the operands of the case's first call."""

_GROUPED = ("loop", "torch", "deepgemm", "vllm", "triton_kernels", OURS)
_BY_SUITE = {
    "grid": _GROUPED,
    "off-grid": _GROUPED,
    "layer": ("torch", INVARIANT, OURS),
    "masked": ("deepgemm", OURS),
    "fp8": ("deepgemm", "vllm", OURS),
    "quantized-layer": (OURS,),
    "uneven": (OURS,),
    "int8": ("torch", OURS),
    "dense": ("torch", OURS),
    "permute102": ("torch", OURS),
    "prenorm": ("torch", "deepgemm", OURS),
    "host": ("torch", OURS),
    "new-size": (OURS,),
    "scaling": (OURS,),
}
_TORCH_BY_SUITE = {"host": contestants.plain_mm, "int8": contestants.int_mm}
_OURS_BY_SUITE: dict[str, Contestant] = {
    "masked": masked.installed,
    "permute102": contestants.installed_permute102,
    "prenorm": contestants.installed_prenorm,
}


@dataclass(frozen=True)
class Lineup:
    contestants: Collection[str] = CONTESTANTS
    candidates: float | None = None
    """Also enter each of our kernels whose estimate is within this factor of the lowest."""
    skip: Collection[str] = ()
    """Patterns of `contestant/variant`."""
    peers: Path | None = None

    def of(self, case: Case) -> dict[str, Contestant]:
        ours: Contestant = contestants.installed_layer if case.is_layer else contestants.installed
        known: dict[str, Contestant] = {
            "loop": contestants.loop,
            "torch": _TORCH_BY_SUITE.get(case.suite, contestants.plain_torch),
            **{name: functools.partial(peers.entries, name, self.peers) for name in PEERS},
            INVARIANT: contestants.invariant_layer,
            OURS: _OURS_BY_SUITE.get(case.suite, ours),
        }
        names = _BY_SUITE[case.suite]
        # The peers' layers are built for one rank.
        if case.is_layer and not case.is_yardstick and case.routing != ONE_RANK:
            names = (*peers.LAYER_PEERS.get(case.format_name, ()), *names)
        entered = {name: known[name] for name in names if name in self.contestants}
        within = self.candidates or (PLAUSIBLE if case.suite == "off-grid" else None)
        if within and not case.is_yardstick:
            listed = masked.candidates if case.suite == "masked" else contestants.candidates
            entered[CANDIDATE] = functools.partial(listed, within=within)
        return entered

    def skips(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.skip)


def workload_of(key: AnyKey, device: torch.device) -> Workload:
    return workload_for(key, device, _GPU_CACHES if device.type == "cuda" else CACHES_PER_LAP)


def calls_of(case: Case, workload: Workload) -> Sequence[Operands]:
    """The same on every run, so that a peer meets only the shapes it was warmed on."""
    if case.suite == "permute102":
        return _permuted(case, workload.device)
    if case.suite in ("quantized-layer", "uneven"):
        layers = cast("LayerWorkload", workload).calls_with(_shared_ids(case, workload))
        for layer in layers:
            share_global_scale(layer.w13)
            share_global_scale(layer.w2)
        return layers
    top_k = 1 if case.suite == "masked" else case.top_k  # so that its counts differ
    calls = workload.calls(case.rows, case.routing, top_k, case.tokens, at_least=MIN_ROUTINGS)
    return _scaled_by_row(calls) if case.suite == "int8" and case.dtype != "int32" else calls


def _shared_ids(case: Case, workload: Workload) -> Tensor:
    """Routings that do not depend on the size of the weights, and so serve every format."""
    samples = max(MIN_ROUTINGS, -(-_SHARED_TOKENS // case.tokens))
    routing = "uniform" if case.routing in (ONE_RANK, IDENTICAL) else case.routing
    sizes = case.tokens, workload.routed_experts, case.top_k
    ids = sample_ids(routing, *sizes, samples=samples, seed=case.tokens, device=workload.device)
    return ids[:, :1].repeat(1, case.tokens, 1) if case.routing == IDENTICAL else ids


def _permuted(case: Case, device: torch.device) -> list[GemmOperands]:
    """Views of an `[M, B, K]` input and an `[M, B, N]` result. Each call has its own input."""
    generator, dtype = torch.Generator(device).manual_seed(0), getattr(torch, case.dtype)
    batch, m, n, k = case.groups, case.tokens, case.n, case.k

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    copies = calls_to_flush(2 * batch * k * (m + n), device)
    bias, out = normal(batch, n), normal(m, batch, n).transpose(0, 1)
    return [
        GemmOperands(
            normal(m, batch, k).transpose(0, 1), (normal(batch, k, n) / k**0.5).mT, bias, None, out
        )
        for _ in range(copies)
    ]


def _scaled_by_row(calls: Sequence[Any]) -> list[GemmOperands]:
    """Turns `linear`'s calls into `int_scaled_matmul`'s, with scales in the result's dtype."""
    x, w = quantized(calls[0].x), quantized(calls[0].w)
    x = x.with_parts([x.values, (x.scales * w.scales.mean()).to(x.dtype).float()])
    return [replace(call, x=x, w=quantized(call.w).values) for call in calls]
