"""Builds `gemm_dispatch._kernels`. Used by `setup.py`, and not installed."""


class NoKernels(Exception):
    """This machine cannot build kernels. The install goes on without them and records why."""


class BuildError(SystemExit):
    """The build was asked for something it cannot do. The install stops with this message."""

    def __init__(self, message: str) -> None:
        super().__init__(f"error: {message}")
