"""The batched GEMM on the `cublas` backend."""

from torch import Tensor

from gemm_dispatch.compat._preference import run_preferring
from gemm_dispatch.ops.dense import batched_gemm


def batched_gemm_fp16(a: Tensor, b: Tensor) -> Tensor:
    """`a[B, M, K] @ b[B, K, N]`."""
    return run_preferring("cublas", batched_gemm, a, b)
