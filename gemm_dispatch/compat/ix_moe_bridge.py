"""The grouped GEMM on the `cublas` backend."""

from torch import Tensor

from gemm_dispatch.compat._preference import run_preferring
from gemm_dispatch.ops import grouped
from gemm_dispatch.ops.counts import CountsLike


def group_gemm(x: Tensor, weights: Tensor, expert_counts: CountsLike, output_dim: int) -> Tensor:
    """As `gemm_dispatch.group_gemm`, but it waits for the counts to reach the host."""
    counts = expert_counts.cpu() if isinstance(expert_counts, Tensor) else expert_counts
    return run_preferring("cublas", grouped.group_gemm, x, weights, counts, output_dim)
