"""Gives a JSON file new content, safely under readers, and keeps who may use it."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import stat
import sys
import uuid
from pathlib import Path
from typing import BinaryIO

from gemm_dispatch.dispatch.shared_folder import share_like_folder


def rewrite(path: Path, content: bytes, dry_run: bool = False) -> None:
    """The caller holds the file's lock. A dry run raises the `OSError` that a real one would."""
    _remove_copies(path)  # those of killed writers
    aside = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with aside.open("xb") as file:
            if path.exists():
                _copy_access(path, aside)
            else:
                share_like_folder(aside)
            _write_durably(file, content)
        if _may_replace(path):
            if not dry_run:
                aside.replace(path)
            return
        with path.open("r+b") as file:
            if not dry_run:
                _overwrite(file, content)
    finally:
        aside.unlink(missing_ok=True)


def _remove_copies(path: Path) -> None:
    for copy in path.parent.glob(f"{glob.escape(path.name)}.*.tmp"):
        with contextlib.suppress(PermissionError):
            copy.unlink()


def _copy_access(source: Path, target: Path) -> None:
    old = source.stat()
    if sys.platform != "win32":
        # Only a member can keep the group, and only root the owner.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(target, owner, group)
    with contextlib.suppress(PermissionError):  # a file system without modes
        shutil.copystat(source, target)  # access control lists too


def _may_replace(path: Path) -> bool:
    """In a sticky folder, such as /tmp, only an owner may."""
    folder = path.parent.stat()
    if sys.platform == "win32" or not (folder.st_mode & stat.S_ISVTX and path.exists()):
        return True
    return os.geteuid() in (0, folder.st_uid, path.stat().st_uid)


def _overwrite(file: BinaryIO, content: bytes) -> None:
    """Spaces take up the room first, so that a full disk leaves the old JSON readable."""
    size = file.seek(0, os.SEEK_END)
    _write_durably(file, b" " * (len(content) - size))
    file.seek(0)
    _write_durably(file, content.ljust(size))


def _write_durably(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())
