"""Measures kernels and fills the tables: `python -m gemm_dispatch.tune`."""
