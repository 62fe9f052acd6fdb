"""Refuses a workload that the host cannot hold.

Linux grants an allocation that cannot fit, and kills the process when it is used.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from gemm_dispatch.dispatch.table_key import AnyKey, LayerKey
from gemm_dispatch.tune.workload import group_bytes

_USABLE_SHARE = 0.8


def require_host_memory(
    key: AnyKey, rows: int, device: torch.device, new_weights: Iterable[AnyKey]
) -> None:
    """Raises `MemoryError` unless a checked call fits, with a copy of each of `new_weights`."""
    if device.type != "cpu":
        return
    if isinstance(key, LayerKey):
        groups = key.experts
        elements = 6 * rows * (key.hidden + key.intermediate)  # the reference's wide rows
    else:
        groups, all_rows = key.groups, rows if key.is_ragged else key.groups * rows
        elements = all_rows * (key.k + 5 * key.n)  # the output, and two bounds for each routing
    weights = groups * sum(map(group_bytes, new_weights))
    if elements * getattr(torch, key.dtype).itemsize + weights > _USABLE_SHARE * _free_bytes():
        raise MemoryError


def _free_bytes() -> float:
    def number(path: str, pattern: str) -> float:
        found = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
        return int(found[1]) if found else math.inf

    machine = 1024 * number("/proc/meminfo", r"MemAvailable:\s*(\d+)")
    return min(machine, number("/sys/fs/cgroup/memory.max", r"(\d+)"))
