"""Shows what a matmul runs and costs on this machine: `python -m gemm_dispatch.probe`."""
