"""What steers calls from outside them: the variables, and `batch_invariant`'s scope."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar


def _reader(name: str) -> Callable[[], str]:
    # `os.environ.get` raises and catches twice for an unset name, a tenth of a call's host time.
    stored, key = os.environ._data, os.environ.encodekey(name)  # type: ignore[attr-defined]
    return lambda: os.environ[name].strip() if key in stored else ""


def _switch(name: str) -> Callable[[], bool]:
    read = _reader(name)
    return lambda: read().lower() not in ("", "0", "false", "no", "off")


process_backend = _reader("GEMM_DISPATCH_BACKEND")
checks_device_counts = _switch("GEMM_DISPATCH_CHECK")
records_misses = _switch("GEMM_DISPATCH_RECORD_MISSES")
engine_format = _reader("GEMM_DISPATCH_FORMAT")
engine_input_format = _reader("GEMM_DISPATCH_INPUT_FORMAT")
serves_untuned = _switch("GEMM_DISPATCH_UNTUNED")
cache_dir_override = _reader("GEMM_DISPATCH_CACHE_DIR")


batch_invariance: ContextVar[bool] = ContextVar("gemm_dispatch_batch_invariant", default=False)
is_batch_invariant = batch_invariance.get
