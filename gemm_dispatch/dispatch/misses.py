"""The log of problems that a run met without a table entry, for `tune --from-misses`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import warnings
from pathlib import Path

from gemm_dispatch import settings
from gemm_dispatch.dispatch.shared_folder import share_like_folder
from gemm_dispatch.dispatch.table import file_stem, user_folder
from gemm_dispatch.dispatch.table_key import AnyKey, bucket, key_of
from gemm_dispatch.layer_problem import AnyProblem
from gemm_dispatch.problem import Device

_RECENT_BYTES = 1 << 20
"""An op reads no more of the log than this, its last few thousand lines."""
_LINE = re.compile(rb'^(.*), "rows": (\d{1,18})}$', re.MULTILINE)

_logged: dict[Path, set[tuple[bytes, int]]] = {}
"""The start of each line, which spells its key, and its bucket."""
_unwritable: set[Path] = set()


def misses_path(device: Device) -> Path:
    return user_folder() / f"{file_stem(device)}.misses.jsonl"


def record_miss(problem: AnyProblem) -> None:
    """Notes a problem that no table has, if the user asked for that."""
    if not settings.records_misses():
        return
    path, key = misses_path(problem.device), _line_start(key_of(problem))
    if path in _unwritable:
        return
    try:
        if path not in _logged:
            _logged[path] = _recent(path)
        if (key, bucket(problem.rows)) not in _logged[path]:
            _logged[path].add((key, bucket(problem.rows)))
            _append(path, b'%s, "rows": %d}' % (key, problem.rows))
    except OSError as error:
        _unwritable.add(path)
        warnings.warn(
            f"gemm_dispatch cannot record misses in {path}: {error.strerror}; "
            "make it writable, or point GEMM_DISPATCH_CACHE_DIR at another folder",
            RuntimeWarning,
            stacklevel=2,
        )


@functools.lru_cache(1024)
def _line_start(key: AnyKey) -> bytes:
    return json.dumps({"op": key.op, **vars(key)}).removesuffix("}").encode()


def _recent(path: Path) -> set[tuple[bytes, int]]:
    if not path.exists():
        return set()
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _RECENT_BYTES, 0))
        return {(key, bucket(int(rows))) for key, rows in _LINE.findall(file.read(_RECENT_BYTES))}


def _append(path: Path, line: bytes) -> None:
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        share_like_folder(path)
    # One unbuffered append, so that the ranks of a job need no lock. In a sticky folder, Linux
    # refuses `O_CREAT` on another user's file.
    with open(path, "a+b", 0, opener=lambda p, flags: os.open(p, flags & ~os.O_CREAT)) as file:
        file.seek(max(file.tell() - 1, 0))
        was_cut_short = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * was_cut_short + line + b"\n")
