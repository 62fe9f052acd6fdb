"""Which backends there are, and how the user has steered the choice."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from gemm_dispatch import settings
from gemm_dispatch.backends import BACKENDS, ixformer
from gemm_dispatch.backends.contract import Backend
from gemm_dispatch.problem import Device

_scoped_backend: ContextVar[str | None] = ContextVar("gemm_dispatch_backend", default=None)


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        origin = " in GEMM_DISPATCH_BACKEND" if name and name == settings.process_backend() else ""
        if name == "ixformer":
            raise ValueError(f"cannot use backend {name!r}{origin}: {ixformer.api.NOT_INSTALLED}")
        raise ValueError(f"unknown backend {name!r}{origin}; expected one of {', '.join(BACKENDS)}")
    return BACKENDS[name]


def forced_backend(argument: str | None = None) -> str | None:
    """The backend that a call must use: its own argument, else its scope's, else the process's."""
    if argument is not None:
        return argument
    return _scoped_backend.get() or settings.process_backend() or None


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces backend `name` on this thread's calls inside the `with` block."""
    token = _scoped_backend.set(backend_named(name).name)
    try:
        yield
    finally:
        _scoped_backend.reset(token)


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Inside the `with` block, a row's bits depend neither on the rest of its batch nor on tables.

    It applies to this thread's GEMMs and layers, but not to `tf32_hc_prenorm_gemm`.
    """
    token = settings.batch_invariance.set(True)
    try:
        yield
    finally:
        settings.batch_invariance.reset(token)


def available_backends() -> list[str]:
    """The backends that run on the current device, the most preferred first."""
    device = Device.current()
    return [name for name, backend in BACKENDS.items() if backend.missing(device) is None]


def get_backend() -> str:
    """The forced backend, else the preferred one on the current device."""
    forced = forced_backend()
    return backend_named(forced).name if forced else available_backends()[0]
