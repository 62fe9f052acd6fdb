"""What the building machine has: a driver, cards, cores and memory."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
from pathlib import Path

from build_support import BuildError

Version = tuple[int, int]

_BYTES_PER_JOB = 4 << 30  # nvcc's peak on a CUTLASS Hopper kernel, rounded up
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_CGROUP_LIMITS = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def answer_of(program: Path, *arguments: str) -> str:
    result = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def _driver() -> ctypes.CDLL | None:
    # Not through torch: an isolated build has none yet, and a CPU build of it sees no card.
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_version() -> Version | None:
    """The newest CUDA that the NVIDIA driver runs, or None without a driver."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def visible_cards() -> list[Version]:
    """The compute capability of each card that `CUDA_VISIBLE_DEVICES` leaves."""
    driver = _driver()
    if driver is None or driver.cuInit(0) != 0:
        return []

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if status := getattr(driver, function)(ctypes.byref(answer), *arguments):
            raise BuildError(f"{function} failed with code {status}; set TORCH_CUDA_ARCH_LIST")
        return answer.value

    cards = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    return [
        (
            ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, card),
            ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, card),
        )
        for card in cards
    ]


def available_memory(root: Path = Path("/")) -> int:
    """Free bytes. In a container /proc/meminfo describes the host, so its limit counts too."""
    meminfo = (root / "proc/meminfo").read_text()
    free = [int(kib) << 10 for kib in re.findall(r"MemAvailable:\s+(\d+)", meminfo)]
    limits = [
        (root / name).read_text().strip() for name in _CGROUP_LIMITS if (root / name).exists()
    ]
    return min(free + [int(limit) for limit in limits if limit.isdigit()], default=0)


def job_count(cores: int, memory: int) -> int:
    """`MAX_JOBS`, or as many compilers as both the cores and the memory carry."""
    requested = os.environ.get("MAX_JOBS", "").strip()
    if not requested:
        return max(1, min(cores, memory // _BYTES_PER_JOB))
    if not requested.isdecimal() or int(requested) == 0:
        raise BuildError(f"MAX_JOBS must be a positive integer, not {requested!r}")
    return int(requested)
