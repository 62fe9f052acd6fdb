"""Refuses a workload that the host cannot hold.

Linux grants an allocation that cannot fit, and kills the process when it is used.
"""

from __future__ import annotations

import contextlib
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

_USABLE_SHARE = 0.8
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def require_host_memory(needed_bytes: float, device: torch.device) -> None:
    if device.type == "cpu" and needed_bytes > _USABLE_SHARE * _free_bytes():
        raise MemoryError


@contextlib.contextmanager
def host_memory_limit(device: torch.device) -> Iterator[None]:
    """Makes an allocation that cannot fit fail, since no estimate knows every kernel's scratch."""
    # CUDA maps far more than it uses.
    if sys.platform != "linux" or device.type != "cpu":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = 1024 * _number("/proc/self/status", r"VmData:\s*(\d+)") + _free_bytes()
    if limit < (math.inf if soft == resource.RLIM_INFINITY else soft):
        resource.setrlimit(resource.RLIMIT_DATA, (int(limit), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch says so with a plain `RuntimeError`."""
    is_hosts = re.search(r"DefaultCPUAllocator|bad_alloc", str(error))
    return isinstance(error, torch.cuda.OutOfMemoryError | MemoryError) or bool(is_hosts)


def _free_bytes() -> float:
    free = 1024 * _number("/proc/meminfo", r"MemAvailable:\s*(\d+)")
    for folder, limit, used in _CGROUPS:
        taken = _number(f"{folder}/memory.stat", rf"(?m)^{used} (\d+)", otherwise=0)
        free = min(free, _number(f"{folder}/{limit}", r"(\d+)") - taken)
    return max(free, 0)


def _number(path: str, pattern: str, otherwise: float = math.inf) -> float:
    found = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return int(found[1]) if found else otherwise
