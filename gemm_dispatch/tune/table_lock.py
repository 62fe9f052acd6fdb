"""The lock under which tuners, of any user, take turns to save a table."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from gemm_dispatch.dispatch.shared_folder import share_like_folder
from gemm_dispatch.dispatch.table_file import TableError

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 3
_PATIENCE_SECONDS = 120

if sys.platform == "win32":
    import msvcrt

    _FLAGS, _Busy = 0, PermissionError

    def _take(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    _FLAGS, _Busy = os.O_NOFOLLOW | os.O_NONBLOCK, BlockingIOError

    def _take(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def locked(table: Path) -> Iterator[None]:
    """Not with `filelock`, which cannot share a lock file among users in every folder."""
    path = table.with_suffix(".lock")
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        share_like_folder(path)
    try:
        descriptor = os.open(path, os.O_RDWR | _FLAGS)
    except PermissionError:  # another user's; only NFS needs more than reading
        descriptor = os.open(path, os.O_RDONLY | _FLAGS)
    try:
        if not _wait(descriptor, _QUIET_SECONDS):
            note = f"waiting up to {_PATIENCE_SECONDS} s for another tuner to save {table}"
            tqdm.write(note, sys.stderr)
            if not _wait(descriptor, _PATIENCE_SECONDS):
                raise TableError(
                    f"another tuner still holds {path}, and may be suspended; "
                    "resume or end it, then run this again to continue"
                )
        yield
    finally:
        os.close(descriptor)


def _wait(descriptor: int, seconds: float) -> bool:
    """Counts polls, since a clock would run on while this tuner is itself suspended."""
    for _ in range(round(seconds / _POLL_SECONDS) + 1):
        with contextlib.suppress(_Busy):
            _take(descriptor)
            return True
        time.sleep(_POLL_SECONDS)
    return False
