"""Times contestants side by side.

A contestant is a list of calls, usually one function on different routing and weight copies. On a
GPU the list is captured into one CUDA graph, so that the host's time stays out of the figure.
"""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name", bound=Hashable)

MIN_LAP_US = 500.0
"""Starting a graph takes the GPU a few µs, which is about 1% of this."""
_HEAD_START_CYCLES = 100_000
_ASSUMED_CACHE_BYTES = 32 << 20


def measure(
    contestants: Mapping[Name, Sequence[Call]],
    device: torch.device,
    *,
    rounds: int = 7,
    eager: Collection[Name] = (),
) -> dict[Name, float]:
    """Each contestant's µs per call: the median of `rounds` interleaved rounds.

    Those named in `eager` are not captured, and their times include the host's.
    """
    return Race(contestants, device, eager=eager).run(rounds)


@dataclass(frozen=True)
class _Lap:
    """One timed run of a contestant."""

    run: Call
    calls: int
    captured: bool = False


class Race(Generic[Name]):
    """Contestants warmed up and captured once, so that any of them can be timed again cheaply."""

    def __init__(
        self,
        contestants: Mapping[Name, Sequence[Call]],
        device: torch.device,
        *,
        eager: Collection[Name] = (),
    ) -> None:
        self._device = device
        self._is_cuda = device.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if self._is_cuda else None
        self._laps: dict[Name, _Lap] = {}
        for name, calls in contestants.items():
            if self._is_cuda and name not in eager:
                self._on_capture_stream(functools.partial(_run_all, calls))
                self._laps[name] = self._capture(calls)
            else:
                _run_all(calls)
                self._laps[name] = _Lap(functools.partial(_run_all, calls), len(calls))

        self.first_look = self._glance(self._laps)
        """Each contestant's µs per call, roughly: enough to tell the hopeless ones."""
        short = [n for n, us in self.first_look.items() if us * self._laps[n].calls < MIN_LAP_US]
        for name in short:
            us = self.first_look[name]
            lap = self._laps[name]
            calls = list(contestants[name]) * math.ceil(MIN_LAP_US / max(us * lap.calls, 1))
            if not lap.captured:
                self._laps[name] = _Lap(functools.partial(_run_all, calls), len(calls))
            elif len(calls) > lap.calls:
                self._laps[name] = self._capture(calls)
        self.first_look |= self._glance(short)

    def run(self, rounds: int, names: Collection[Name] | None = None) -> dict[Name, float]:
        """The median µs per call of the contestants named, or of all."""
        entered = [name for name in self._laps if names is None or name in names]
        # Each round starts one further on, so that nobody always inherits the same clock speed.
        order = [
            entered[(r + i) % len(entered)] for r in range(rounds) for i in range(len(entered))
        ]
        laps = [self._laps[name] for name in order]
        elapsed = self._time_on_gpu(laps) if self._is_cuda else map(_time_on_host, laps)
        samples: dict[Name, list[float]] = {name: [] for name in entered}
        for name, lap, us in zip(order, laps, elapsed, strict=True):
            samples[name].append(us / lap.calls)
        return {name: statistics.median(times) for name, times in samples.items()}

    def _glance(self, names: Collection[Name]) -> dict[Name, float]:
        """The quicker of two laps: a graph's first also uploads it, and either may be held up."""
        first, second = self.run(1, names), self.run(1, names)
        return {name: min(first[name], second[name]) for name in first}

    def _time_on_gpu(self, laps: Sequence[_Lap]) -> list[float]:
        spans: list[tuple[Any, Any]] = []
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            ballast = torch.empty(2 * cache_bytes(self._device) // 4, device=self._device)
            for lap in laps:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                # Weights that a rival left in L2 would stay there for a kernel that streams.
                ballast.sum()
                if lap.captured:  # keeps the GPU busy until the host has queued the replay
                    torch.cuda._sleep(_HEAD_START_CYCLES)
                else:  # or earlier work would hide the host's time
                    stream.synchronize()
                start.record(stream)
                lap.run()
                end.record(stream)
                spans.append((start, end))
            stream.synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in spans]

    def _capture(self, calls: Sequence[Call]) -> _Lap:
        graph = torch.cuda.CUDAGraph()

        # `torch.cuda.graph` would also synchronise and empty the allocator's cache every time.
        def record() -> None:
            graph.capture_begin(pool=self._pool)
            try:
                _run_all(calls)
            finally:
                graph.capture_end()

        self._on_capture_stream(record)
        return _Lap(graph.replay, len(calls), captured=True)

    def _on_capture_stream(self, work: Call) -> None:
        current, side = torch.cuda.current_stream(self._device), _capture_stream(self._device)
        side.wait_stream(current)
        with torch.cuda.device(self._device), torch.cuda.stream(side):
            work()
        current.wait_stream(side)


def cache_bytes(device: torch.device) -> int:
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return getattr(properties, "L2_cache_size", 0) or _ASSUMED_CACHE_BYTES


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _run_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _time_on_host(lap: _Lap) -> float:
    start = time.perf_counter()
    lap.run()
    return 1e6 * (time.perf_counter() - start)
