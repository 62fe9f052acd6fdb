"""One adapter per backend; the only importers of the extension."""

from gemm_dispatch.backends.base import Backend, Kernel
from gemm_dispatch.backends.torch_ops import TorchBackend

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (TorchBackend(),)}
"""By name, the most preferred first."""

__all__ = ["BACKENDS", "Backend", "Kernel"]
