"""What the commands that time kernels share: their exit statuses, errors and typed sizes."""

from __future__ import annotations

import argparse
import sys

from gemm_dispatch.tune.jobs.shapes import MAX_TYPED_SIZE

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def complain(error: Exception | str) -> int:
    print(f"error: {error}", file=sys.stderr)
    return BAD_INPUT


def parse_count(text: str) -> int:
    # A leading zero is the tail of `1,024`, which would otherwise pass for 1 and 24.
    if not (text.isdecimal() and text[0] != "0" and len(text) < 10 and int(text) <= MAX_TYPED_SIZE):
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 1 to {MAX_TYPED_SIZE}, got {text!r}"
        )
    return int(text)
