"""The grouped GEMM on the `cutlass` backend."""

from torch import Tensor

from gemm_dispatch.compat._preference import run_preferring
from gemm_dispatch.ops.counts import CountsLike
from gemm_dispatch.ops.grouped import group_gemm


def moe_group_gemm(x: Tensor, weights: Tensor, expert_counts: CountsLike) -> Tensor:
    """Each expert's rows of `x[T, K]` times its `weights[E, N, K]`, transposed."""
    return run_preferring("cutlass", group_gemm, x, weights, expert_counts)
