"""Runs heats, writing each to the CSV as it ends."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

import gemm_dispatch
from benchmarks import records
from benchmarks.cases import Heat
from benchmarks.race import FAULT, Fault, Track
from benchmarks.records import Record
from benchmarks.summary import progress, rows_of
from gemm_dispatch.problem import Device


def run(heats: Sequence[Heat], track: Track, path: Path, command: str) -> list[Record]:
    """Runs those that the CSV lacks, and returns all that it then holds."""
    card = Device.of(track.device).name
    earlier = records.read(path) if path.exists() else []
    if other := {record.card for record in earlier} - {card}:
        raise ValueError(f"{path} was measured on {other.pop()}, and this is {card}")
    track.faulted = {record.name for record in earlier if record.error.startswith(FAULT)}
    done = {record.case for record in earlier if not record.error.startswith(FAULT)}

    def save(found: Sequence[Record]) -> None:
        if found:
            versions = _versions(track.lineup.peers, found[0].case.is_layer)
            found = [replace(r, card=card, versions=versions, command=command) for r in found]
        records.append(path, found)

    path.parent.mkdir(parents=True, exist_ok=True)
    save([])
    pending = [heat for heat in heats if not done.issuperset(heat)]
    if kept := len(heats) - len(pending):
        print(f"{kept} rows stay as {path} has them, whoever ran in them.", flush=True)
    for heat in pending:
        try:
            found = track.run(heat)
        except Fault as fault:
            save([fault.record])
            raise
        save(found)
        for row in rows_of(found):
            print(progress(row), flush=True)
    return records.read(path)


@functools.cache
def _versions(peers: Path | None, is_layer: bool) -> str:
    found = [f"gemm_dispatch {gemm_dispatch.__version__}", f"torch {torch.__version__}"]
    for name in ("triton", "vllm", "humming-kernels") if is_layer else ("triton",) * bool(peers):
        if installed := next(iter(importlib.metadata.distributions(name=name)), None):
            found.append(f"{name} {installed.version}")
    if peers and not is_layer:
        wheel = (peers / "WHEEL").read_text().strip()
        found.append(f"peers from {' '.join(wheel.split('-')[:2])}")
    return ", ".join(found)
