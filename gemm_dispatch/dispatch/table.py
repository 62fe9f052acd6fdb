"""Finds the stored timings that apply to a problem."""

from __future__ import annotations

import os
import re
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from gemm_dispatch import settings
from gemm_dispatch.dispatch.table_file import Entry, Table, TableError, Timing, read_table
from gemm_dispatch.dispatch.table_key import Key, bucket, key_of
from gemm_dispatch.layer_problem import AnyProblem
from gemm_dispatch.problem import Device

SHIPPED_FOLDER = Path(__file__).parent.parent / "tables"
_NEIGHBOUR_RATIO = 2


@dataclass(frozen=True)
class Match:
    source: str
    """`user table` or `shipped table`"""
    path: Path
    rows: int
    """The bucket that was tuned."""
    exact: bool
    """False when `rows` is a neighbour of the problem's own bucket."""
    timings: tuple[Timing, ...]
    """The kernel to use first, then its stand-ins."""
    key: str
    """What it is filed under, which may be the key of a like problem."""


def matches(problem: AnyProblem) -> list[Match]:
    """The entries that apply to `problem`, the one to prefer first."""
    if problem.is_empty:
        return []
    own_bucket, keys = bucket(problem.rows), _keys_for(problem)

    def distance(rows: int) -> float:
        return 0 if rows == own_bucket else max(rows / problem.rows, problem.rows / rows)

    found = [
        Match(
            source, path, int(rows), int(rows) == own_bucket, Entry.from_json(stored).timings, key
        )
        for source, path in table_paths(problem.device).items()
        for key in keys
        for rows, stored in load_table(path).get(key, {}).items()
        if distance(int(rows)) <= _NEIGHBOUR_RATIO
    ]
    return sorted(found, key=lambda match: distance(match.rows))


def _keys_for(problem: AnyProblem) -> list[str]:
    """Its own key, then those whose kernels a GPU runs at the same speed."""
    key = key_of(problem)
    keys = [key, replace(key, host_counts=False) if isinstance(key, Key) else key]
    if problem.device.is_cuda and key.dtype == "float16":
        keys += [replace(alike, dtype="bfloat16") for alike in keys]
    return list(dict.fromkeys(map(str, keys)))


def table_paths(device: Device) -> dict[str, Path]:
    """Where this device's tables are, or would be, by source; the one to prefer first."""
    name = f"{file_stem(device)}.json"
    return {"user table": user_folder() / name, "shipped table": SHIPPED_FOLDER / name}


def file_stem(device: Device) -> str:
    return re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-") or device.handle.type


def user_folder() -> Path:
    folder = settings.cache_dir_override() or Path(_platform_caches(), "gemm_dispatch")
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
