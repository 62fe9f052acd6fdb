"""How a command ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NoReturn

_CLOSED_PIPE = 141


def exit_after(main: Callable[[], int]) -> NoReturn:
    """Quietly, if its reader leaves first, as `head` does."""
    try:
        status = main()
        sys.stdout.flush()
    except BrokenPipeError:
        os._exit(_CLOSED_PIPE)  # the usual way would flush again
    sys.exit(status)
