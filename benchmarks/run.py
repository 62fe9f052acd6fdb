"""Runs heats, writing each to the CSV as it ends."""

from __future__ import annotations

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
    card, versions = Device.of(track.device).name, _versions(track.lineup.peers)
    earlier = records.read(path) if path.exists() else []
    if other := {record.card for record in earlier} - {card}:
        raise ValueError(f"{path} was measured on {other.pop()}, and this is {card}")
    track.faulted = {record.name for record in earlier if record.error.startswith(FAULT)}
    done = {record.case for record in earlier if not record.error.startswith(FAULT)}

    def save(found: Sequence[Record]) -> None:
        stamped = [replace(r, card=card, versions=versions, command=command) for r in found]
        records.append(path, stamped)

    path.parent.mkdir(parents=True, exist_ok=True)
    save([])
    for heat in heats:
        if not done.issuperset(heat):
            try:
                found = track.run(heat)
            except Fault as fault:
                save([fault.record])
                raise
            save(found)
            for row in rows_of(found):
                print(progress(row), flush=True)
    return records.read(path)


def _versions(peers: Path | None) -> str:
    found = [f"gemm_dispatch {gemm_dispatch.__version__}", f"torch {torch.__version__}"]
    if peers:
        if triton := next(iter(importlib.metadata.distributions(name="triton")), None):
            found.append(f"triton {triton.version}")
        wheels = (" ".join(name.split("-")[:2]) for name in (peers / "WHEEL").read_text().split())
        found.append(f"peers from {' and '.join(wheels)}")
    return ", ".join(found)
