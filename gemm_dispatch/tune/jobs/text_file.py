"""Reads the small text files that users hand to the tuner."""

from __future__ import annotations

import json
from pathlib import Path

_MAX_BYTES = 16 << 20


def read_text(path: Path, kind: str) -> str:
    """Raises `ValueError` with the cause. `kind` says what the file should be."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(content) > _MAX_BYTES:
        raise ValueError(f"too large to be {kind}")
    # Only ASCII fields matter, so text in a legacy code page does no harm.
    text = content.decode(json.detect_encoding(content), errors="surrogateescape")
    if "\0" in text:
        raise ValueError(f"expected {kind}, got a binary file")
    if not text.strip():
        raise ValueError("the file is empty")
    return text
