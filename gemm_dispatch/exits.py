"""How a command ends."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

_CLOSED_PIPE = 141


@contextlib.contextmanager
def leaving_with_the_reader() -> Iterator[None]:
    """Ends the process quietly if its reader leaves first, as `head` does."""
    try:
        try:
            yield
        except SystemExit:  # as after --help
            sys.stdout.flush()
            raise
        sys.stdout.flush()
    except BrokenPipeError:
        os._exit(_CLOSED_PIPE)  # the usual way would flush again


def exit_after(main: Callable[[], int]) -> NoReturn:
    with leaving_with_the_reader():
        status = main()
    sys.exit(status)
