import os
import sys

from gemm_dispatch.tune.cli import main

if __name__ == "__main__":
    try:
        sys.exit(main())
    except BrokenPipeError:  # as under `--show | head`; leaving the usual way would flush again
        os._exit(141)
