"""Finds the stored timings that apply to a problem."""

from __future__ import annotations

import itertools
import os
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gemm_dispatch import settings
from gemm_dispatch.dispatch.table_file import Table, TableError, Timing, read_table
from gemm_dispatch.dispatch.table_key import AnyKey, Key, bucket, key_of
from gemm_dispatch.layer_problem import AnyProblem
from gemm_dispatch.problem import Device

SHIPPED_FOLDER = Path(__file__).parent.parent / "tables"
_NEIGHBOUR_RATIO = 2


@dataclass(frozen=True, eq=False)
class Match:
    source: str
    """`user table` or `shipped table`"""
    path: Path
    rows: int
    """The bucket that was tuned."""
    exact: bool
    """False when `rows` is a neighbour of the problem's own bucket."""
    stored: dict[str, Any]
    key: str
    """What it is filed under, which may be the key of a like problem."""

    @property
    def timings(self) -> Iterator[Timing]:
        """The kernel to use first, then its stand-ins."""
        return itertools.starmap(Timing, self.stored["kernels"])


def entries_for(problem: AnyProblem) -> list[Match]:
    """Those of any size, the tables and keys to prefer first."""
    if problem.is_empty:
        return []
    own_bucket, keys = bucket(problem.rows), _alike(key_of(problem), problem.device.is_cuda)
    return [
        Match(source, path, int(rows), int(rows) == own_bucket, stored, key)
        for source, path in table_paths(problem.device).items()
        for key in keys
        for rows, stored in load_table(path).get(key, {}).items()
    ]


def nearest_first(entries: list[Match], rows: int) -> list[Match]:
    """Those that apply to so many rows."""
    least, most = rows / _NEIGHBOUR_RATIO, rows * _NEIGHBOUR_RATIO
    return sorted(
        (entry for entry in entries if entry.exact or least <= entry.rows <= most),
        key=lambda entry: 0 if entry.exact else max(entry.rows / rows, rows / entry.rows),
    )


def _alike(key: AnyKey, is_cuda: bool) -> list[str]:
    """Its own spelling, then those of the keys whose kernels a GPU runs at the same speed."""
    keys = [key, replace(key, host_counts=False) if isinstance(key, Key) else key]
    if is_cuda and key.dtype == "float16":
        keys += [replace(alike, dtype="bfloat16") for alike in keys]
    return list(dict.fromkeys(map(str, keys)))


def table_paths(device: Device) -> dict[str, Path]:
    """Where this device's tables are, or would be, by source; the one to prefer first."""
    name = f"{file_stem(device)}.json"
    return {"user table": user_folder() / name, "shipped table": SHIPPED_FOLDER / name}


def file_stem(device: Device) -> str:
    return re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-") or device.handle.type


def user_folder() -> Path:
    folder = settings.cache_dir_override() or f"{_platform_caches()}/gemm_dispatch"
    # `Path.expanduser` raises for a user without a home, as in many containers.
    return Path(os.path.expanduser(folder))  # noqa: PTH111


def _platform_caches() -> str:
    if sys.platform == "win32":
        return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    if sys.platform == "darwin":
        return "~/Library/Caches"
    return os.environ.get("XDG_CACHE_HOME") or "~/.cache"


_tables: dict[Path, Table] = {}


def load_table(path: Path) -> Table:
    """Reads `path` once, so that a call keeps its kernel, and its bits, while a tuner runs."""
    if path not in _tables:
        try:
            _tables[path] = read_table(path)
        except TableError as error:
            _tables[path] = {}
            warnings.warn(f"gemm_dispatch is ignoring a table: {error}", RuntimeWarning, 2)
    return _tables[path]


def forget_tables() -> None:
    _tables.clear()
