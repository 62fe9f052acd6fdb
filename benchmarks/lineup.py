"""Who runs on a case, and on which inputs."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import contestants, peers
from benchmarks.cases import Case
from benchmarks.entry import Entry
from benchmarks.records import CANDIDATE, CONTESTANTS, OURS, PEERS
from gemm_dispatch.tune.layer_workload import AnyOperands, AnyWorkload, LayerWorkload
from gemm_dispatch.tune.routing import sample_counts

MIN_ROUTINGS = 3
PLAUSIBLE = 3.0
"""A candidate is plausible when its estimate is within this factor of the lowest."""

Contestant = Callable[[Case, Any], list[Entry]]
"""Takes the operands of the case's first call."""

_GROUPED = ("loop", "torch", "deepgemm", "vllm", "triton_kernels", OURS)
_BY_SUITE = {
    "grid": _GROUPED,
    "off-grid": _GROUPED,
    "layer": ("torch", "vllm", "sglang", OURS),
    "dense": ("torch", OURS),
    "host": ("torch", OURS),
    "scaling": (OURS,),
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
        known: dict[str, Contestant] = {
            "loop": contestants.loop,
            "torch": contestants.plain_mm if case.suite == "host" else contestants.plain_torch,
            **{name: functools.partial(peers.entries, name, self.peers) for name in PEERS},
            OURS: contestants.installed_layer if case.is_layer else contestants.installed,
        }
        entered = {name: known[name] for name in _BY_SUITE[case.suite] if name in self.contestants}
        if within := self.candidates or (PLAUSIBLE if case.suite == "off-grid" else None):
            entered[CANDIDATE] = functools.partial(contestants.candidates, within=within)
        return entered

    def skips(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.skip)


def calls_of(case: Case, workload: AnyWorkload) -> Sequence[AnyOperands]:
    """The same on every run, so that a peer meets only the shapes it was warmed on."""
    if isinstance(workload, LayerWorkload):
        return workload.calls(case.rows, case.routing, seed=case.tokens, at_least=MIN_ROUTINGS)
    if not case.is_ragged:
        return workload.calls(case.rows)
    calls = workload.calls(case.rows, case.routing, case.top_k, seed=case.tokens)
    if len(calls) >= MIN_ROUTINGS:
        return calls
    sizes = (case.rows, case.groups, case.top_k)
    return workload.calls_with(
        sample_counts(
            case.routing, *sizes, samples=MIN_ROUTINGS, seed=case.tokens, device=workload.device
        )
    )
