"""Dense and grouped GEMMs on the `hgemm` backend."""

from torch import Tensor

from gemm_dispatch.compat._preference import run_preferring
from gemm_dispatch.ops.counts import CountsLike
from gemm_dispatch.ops.dense import gemm
from gemm_dispatch.ops.grouped import group_gemm


def hgemm(a: Tensor, b: Tensor) -> Tensor:
    """`a[M, K] @ b[K, N]`."""
    return run_preferring("hgemm", gemm, a, b)


def moe_expert_gemm(x: Tensor, weights: Tensor, expert_counts: CountsLike) -> Tensor:
    """Each expert's rows of `x[T, K]` times its `weights[E, N, K]`, transposed."""
    return run_preferring("hgemm", group_gemm, x, weights, expert_counts)
