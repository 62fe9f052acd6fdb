"""The table format: reading a file, and spelling one. docs/tuning.md describes it."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = 1
MAX_BYTES = 64 << 20
_MAX_FIELD_DEPTH = 32

Table = dict[str, dict[str, dict[str, Any]]]
"""Checked JSON by key, then by bucket. Kept as it was read, so unknown fields survive a merge."""


class TableError(Exception):
    """A table cannot be read or written. The message names the file and the cause."""


@dataclass(frozen=True)
class Timing:
    kernel: str
    """`backend/candidate`"""
    revision: int
    microseconds: float


@dataclass(frozen=True)
class Entry:
    timings: tuple[Timing, ...]
    """The kernel to use first, then its stand-ins."""
    heuristic: str
    """The kernel that the heuristic chose when this was tuned."""
    torch_us: float

    @property
    def heuristic_over_best(self) -> float | None:
        """The heuristic's time over the fastest, or None if its kernel failed the check."""
        times = {timing.kernel: timing.microseconds for timing in self.timings}
        return times[self.heuristic] / min(times.values()) if self.heuristic in times else None

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Entry:
        timings = tuple(Timing(*timing) for timing in stored["kernels"])
        return Entry(timings, stored["heuristic"], stored["torch_us"])

    def to_json(self) -> dict[str, Any]:
        kernels = [[t.kernel, t.revision, _rounded(t.microseconds)] for t in self.timings]
        return {
            "kernels": kernels,
            "heuristic": self.heuristic,
            "torch_us": _rounded(self.torch_us),
        }


def read_table(path: Path) -> Table:
    """The entries in `path`; none if there is no such file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise TableError(f"cannot read {path}: {error.strerror}") from None
    try:
        return _checked_entries(content, path)
    except ValueError as error:
        raise TableError(f"{path} is corrupt ({error}); delete it or move it away") from None


def table_text(table: Table, device_name: str) -> str:
    """Sorted JSON with one line per entry."""

    def shape_text(key: str) -> str:
        lines = (
            f'  "{rows}": {json.dumps(table[key][rows], separators=(",", ":"))}'
            for rows in sorted(table[key], key=int)
        )
        return f" {json.dumps(key)}: {{\n" + ",\n".join(lines) + "\n }"

    head = f'{{"format": {FORMAT}, "device": {json.dumps(device_name)}, "entries": {{\n'
    return head + ",\n".join(map(shape_text, sorted(table))) + "\n}}\n"


def _checked_entries(content: bytes, path: Path) -> Table:
    if len(content) > MAX_BYTES:
        raise TableError(
            f"{path} is over {MAX_BYTES >> 20} MB, too large for a table; move it away"
        )
    try:
        document = json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it has no format version")
    if version > FORMAT:
        raise TableError(
            f"{path} has format {version}, newer than this version's {FORMAT}; upgrade "
            "gemm_dispatch, or point GEMM_DISPATCH_CACHE_DIR at another folder"
        )
    entries = document.get("entries")
    if not isinstance(entries, dict):
        raise ValueError("it has no entries")
    for key, buckets in entries.items():
        if not _is_name(key):
            raise ValueError(f"the key {key!r:.80} is malformed")
        if not isinstance(buckets, dict):
            raise ValueError(f"{key!r:.80} has no buckets")
        for rows, entry in buckets.items():
            if not (_is_bucket(rows) and _is_entry(entry)):
                raise ValueError(f"the entry for {key!r:.80} at {rows!r:.20} rows is malformed")
    return entries


def _is_bucket(rows: str) -> bool:
    return rows.isascii() and rows.isdigit() and rows[0] != "0" and len(rows) < 19


def _is_entry(entry: object) -> bool:
    if not isinstance(entry, dict) or not isinstance(kernels := entry.get("kernels"), list):
        return False
    return (
        _is_name(entry.get("heuristic"))
        and _is_time(entry.get("torch_us"))
        and len(kernels) > 0
        and all(map(_is_timing, kernels))
        and all(_is_shallow(value) for name, value in entry.items() if name != "kernels")
    )


def _is_shallow(value: object, depth: int = 0) -> bool:
    """Unknown fields are written back, and `json` can read deeper ones than it can write."""
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth < _MAX_FIELD_DEPTH and all(_is_shallow(item, depth + 1) for item in items)


def _is_timing(timing: object) -> bool:
    if type(timing) is not list or len(timing) != 3:
        return False
    return _is_name(timing[0]) and type(timing[1]) is int and _is_time(timing[2])


def _is_name(value: object) -> bool:
    # JSON can spell half of a surrogate pair, which `print` cannot.
    return type(value) is str and value.isprintable()


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 1e-6 < value < 1e15


def _rounded(microseconds: float) -> float:
    return round(microseconds, 3 - math.floor(math.log10(microseconds)))
