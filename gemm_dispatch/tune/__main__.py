from gemm_dispatch.exits import exit_after
from gemm_dispatch.tune.cli import main

if __name__ == "__main__":
    exit_after(main)
