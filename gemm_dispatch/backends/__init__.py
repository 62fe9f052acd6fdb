"""The backends, each a list of families of kernels. Only they import the extension."""

from gemm_dispatch.backends import cublas, cutlass, gemv, hgemm, hopper, ixformer, mma, torch_ops
from gemm_dispatch.backends.contract import Backend

BACKENDS: dict[str, Backend] = {
    module.BACKEND.name: module.BACKEND
    for module in (hopper, gemv, mma, cutlass, cublas, hgemm, torch_ops, ixformer)
    if module is not ixformer or ixformer.api.is_installed()
}
"""By name, the most preferred first."""
