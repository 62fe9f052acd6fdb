"""Checks, times and profiles a lineup."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from gemm_dispatch.probe.entrants import Entrant, Lineup
from gemm_dispatch.probe.launches import Launch, recording
from gemm_dispatch.tune.host_memory import is_out_of_memory
from gemm_dispatch.tune.timer import Call, measure

SLOW_ROUND_US = 2e6
"""If one call of each entrant takes a CPU longer than this in all, that round must do."""
NO_KERNELS = "the profiler recorded no device kernels"


@dataclass
class Result:
    name: str
    weights: str
    kernel: str | None
    eager_us: float | None = None
    """With the host's time."""
    graph_us: float | None = None
    """Without it."""
    launches: list[Launch] | None = None
    launches_note: str | None = None
    """Why there are none."""
    error: str | None = None


@dataclass
class Section:
    results: list[Result]
    absent: dict[str, str]
    timed_once: bool = False
    notes: list[str] = field(default_factory=list)


def run(lineups: Sequence[Lineup], device: torch.device) -> list[Section]:
    sections = [_timed(lineup, device) for lineup in lineups]
    # Last, since a GPU's profiler leaves hooks behind that slow every later launch.
    if device.type == "cuda":
        for lineup, section in zip(lineups, sections, strict=True):
            for entrant, result in zip(lineup.entrants, section.results, strict=True):
                if result.eager_us is not None:
                    _list_kernels(entrant, result, device)
    return sections


def _timed(lineup: Lineup, device: torch.device) -> Section:
    results, first_us, eager, captured = {}, {}, {}, {}
    for entrant in lineup.entrants:
        result = results[entrant.name] = Result(entrant.name, entrant.weights, entrant.kernel)
        try:
            first_us[entrant.name] = _first_call(entrant, result, lineup, device)
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            result.error = _one_line(error)
            continue
        eager[entrant.name] = entrant.calls
        if entrant.capturable and device.type == "cuda":
            captured[entrant.name] = entrant.calls

    is_slow = device.type == "cpu" and sum(first_us.values()) > SLOW_ROUND_US
    section = Section(list(results.values()), lineup.absent, timed_once=is_slow)
    for name, us in (first_us if is_slow else _measure(eager, device, is_eager=True)).items():
        results[name].eager_us = us
    try:
        for name, us in _measure(captured, device, is_eager=False).items():
            results[name].graph_us = us
    except RuntimeError as error:
        section.notes.append(f"There are no graph times: {_one_line(error)}")
    return section


def _measure(
    calls: Mapping[str, Sequence[Call]], device: torch.device, *, is_eager: bool
) -> dict[str, float]:
    return measure(calls, device, eager=calls if is_eager else ()) if calls else {}


def _first_call(entrant: Entrant, result: Result, lineup: Lineup, device: torch.device) -> float:
    """Checks it, and returns the host's µs. On a CPU it is also the call that is profiled."""
    is_cpu = device.type == "cpu"
    with recording(device) if is_cpu else contextlib.nullcontext() as operators:
        start = time.perf_counter()
        output = entrant.calls[0]()
        us = 1e6 * (time.perf_counter() - start)
    if is_cpu:
        result.launches = operators or None
        result.launches_note = None if operators else "the profiler recorded no matrix operator"
    else:
        torch.cuda.synchronize(device)
    if wrong := lineup.reference.mismatch(entrant.as_tensor(output).reshape(lineup.result_shape)):
        result.error = f"wrong result: {wrong}"
    return us


def _list_kernels(entrant: Entrant, result: Result, device: torch.device) -> None:
    try:
        with recording(device) as kernels:
            entrant.calls[0]()
    except (RuntimeError, AssertionError) as error:  # a torch built without it asserts
        result.launches_note = f"the profiler failed: {_one_line(error)}"
    else:
        result.launches, result.launches_note = (kernels, None) if kernels else (None, NO_KERNELS)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
