"""The module names that existing CoreX code imports, each on the backend that it stands for."""

from gemm_dispatch.compat import (
    corex_batched_gemm,
    cuinfer_gemm_wrapper,
    gemm_grouped,
    hgemm,
    ix_moe_bridge,
)

__all__ = ["corex_batched_gemm", "cuinfer_gemm_wrapper", "gemm_grouped", "hgemm", "ix_moe_bridge"]
