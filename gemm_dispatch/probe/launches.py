"""What a call launches, according to the torch profiler."""

from __future__ import annotations

import collections
import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

_MULTIPLYING_OPERATOR = re.compile(r"aten::\w*(mm|mv|dot)")


@dataclass(frozen=True)
class Launch:
    name: str
    count: int


@contextlib.contextmanager
def recording(device: torch.device) -> Iterator[list[Launch]]:
    """A list that the block's end fills: with a GPU's kernels, or a CPU's multiplying operators."""
    is_cuda = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if is_cuda else [])]
    launches: list[Launch] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")  # there is only one cycle
        with profile(activities=activities) as profiler:
            yield launches
            if is_cuda:
                torch.cuda.synchronize(device)
    launches += launches_in(profiler.events() or (), is_cuda)


def launches_in(events: Iterable[Any], is_cuda: bool) -> list[Launch]:
    """In the order of their first appearance."""
    names = (
        event.name
        for event in sorted(events, key=lambda event: event.time_range.start)
        if (
            event.device_type.name == "CUDA"
            if is_cuda
            else _MULTIPLYING_OPERATOR.fullmatch(event.name)
        )
    )
    return [Launch(name, count) for name, count in collections.Counter(names).items()]
