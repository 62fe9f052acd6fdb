"""Makes files that everyone who shares their folder can use."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from pathlib import Path


def share_like_folder(path: Path) -> None:
    """Whatever the umask, lets in whoever may write to its folder, and so could replace it."""
    folder, mode = path.parent.stat(), stat.S_IMODE(path.stat().st_mode)
    # Some file systems have no modes, and a folder's owner need not be in its group.
    with contextlib.suppress(OSError):
        if folder.st_mode & stat.S_IWOTH:
            path.chmod(mode | 0o066)
        elif folder.st_mode & stat.S_IWGRP and sys.platform != "win32":
            os.chown(path, -1, folder.st_gid)
            path.chmod(mode | 0o060)
