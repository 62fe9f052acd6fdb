import sys

from gemm_dispatch.probe.cli import main

if __name__ == "__main__":
    sys.exit(main())
