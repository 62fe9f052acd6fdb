"""One adapter per backend; the only importers of the extension."""

from gemm_dispatch.backends import ixformer_api
from gemm_dispatch.backends.base import Backend, Kernel, LayerKernel
from gemm_dispatch.backends.cublas import CublasBackend
from gemm_dispatch.backends.cutlass import CutlassBackend
from gemm_dispatch.backends.gemv import GemvBackend
from gemm_dispatch.backends.hgemm import HgemmBackend
from gemm_dispatch.backends.hopper import HopperBackend
from gemm_dispatch.backends.ixformer import IxformerBackend
from gemm_dispatch.backends.torch_ops import TorchBackend

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        HopperBackend(),
        GemvBackend(),
        CutlassBackend(),
        CublasBackend(),
        HgemmBackend(),
        TorchBackend(),
        *([IxformerBackend()] if ixformer_api.is_installed() else []),
    )
}
"""By name, the most preferred first."""

__all__ = ["BACKENDS", "Backend", "Kernel", "LayerKernel"]
