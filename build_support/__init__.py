"""Builds `gemm_dispatch._kernels`. Used by `setup.py`, and not installed."""

# Either installer would otherwise reuse the wheel that it built the last time.
REINSTALL = (
    "reinstall with `pip install --no-cache-dir --force-reinstall --no-deps` "
    "or `uv pip install --no-cache --reinstall-package gemm_dispatch`"
)


class NoKernels(Exception):
    """This machine cannot build kernels. The install goes on without them and records why."""


class BuildError(SystemExit):
    """The build was asked for something it cannot do. The install stops with this message."""

    def __init__(self, message: str) -> None:
        super().__init__(f"error: {message}")


def say(message: str) -> None:
    """Prints a line that `scripts/run` picks out of the build's log."""
    print(f"gemm_dispatch: {message}", flush=True)
