"""Runs a script in which the modules of gemm_dispatch.compat import by their bare names."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

from gemm_dispatch import compat
from gemm_dispatch.exits import leaving_with_the_reader


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m gemm_dispatch.compat", "%(prog)s [-h] script [args ...]", __doc__
    )
    parser.add_argument("script", type=Path, help="a Python file; all that follows is its own")
    with leaving_with_the_reader():
        script = parser.parse_args(sys.argv[1:2]).script
    if not script.is_file():
        parser.error(f"{script} is not a file")

    sys.modules.update({name: getattr(compat, name) for name in compat.__all__})
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(script.resolve().parent)  # as `python script` has it
    # Processes that multiprocessing spawns inherit the path, and not the modules.
    sys.path.insert(1, str(Path(compat.__file__).parent))
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
