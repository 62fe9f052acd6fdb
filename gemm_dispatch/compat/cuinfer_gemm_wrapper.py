"""Dense and batched GEMMs on the `cublas` backend, the platform's vendor library."""

from torch import Tensor

from gemm_dispatch.compat._preference import run_preferring
from gemm_dispatch.ops.dense import batched_gemm, gemm


def cuinfer_gemm(a: Tensor, b: Tensor, trans_b: bool = False) -> Tensor:
    """`a[M, K] @ b[K, N]`. With `trans_b`, `b` is stored `[N, K]`."""
    return run_preferring("cublas", gemm, a, _as_kn(b, trans_b))


def cuinfer_gemm_batched(a: Tensor, b: Tensor, trans_b: bool = False) -> Tensor:
    """`a[B, M, K] @ b[B, K, N]`. With `trans_b`, `b` is stored `[B, N, K]`."""
    return run_preferring("cublas", batched_gemm, a, _as_kn(b, trans_b))


def _as_kn(b: Tensor, trans_b: bool) -> Tensor:
    # What is no matrix is left for the op's checks to name.
    return b.mT if trans_b and isinstance(b, Tensor) and b.dim() >= 2 else b
