"""Races gemm_dispatch against torch and its peers: `python -m benchmarks --help`."""
