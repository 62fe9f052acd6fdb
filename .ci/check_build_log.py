"""Fails unless a build's log shows every source compiled, and no kernel slowed down by ptxas.

Usage: check_build_log.py LOG CSRC
"""

import re
import sys
from pathlib import Path

_NINJA_STEP = re.compile(r"\[\d+/\d+\] .* -c '?(.+?\.(?:cu|cpp))'? -o ")
# ptxas reports serialised wgmma and an ignored setmaxnreg as mere information.
_SLOWDOWN = re.compile(r"ptxas .*(spilled|Performance Loss|are serialized|setmaxnreg.* ignored).*")


def faults(log: str, csrc: Path) -> list[str]:
    found, compiled, source = [], set(), None
    for line in log.splitlines():
        if step := _NINJA_STEP.search(line):
            source = Path(step[1]).resolve()
            compiled.add(source)
        elif slowdown := _SLOWDOWN.search(line):
            found.append(f"{source}: {slowdown[0]}")
    sources = {path.resolve() for path in [*csrc.rglob("*.cu"), *csrc.rglob("*.cpp")]}
    return found + [f"{path}: not compiled" for path in sorted(sources - compiled)]


if __name__ == "__main__":
    log_path, csrc_path = map(Path, sys.argv[1:])
    if report := faults(log_path.read_text(errors="replace"), csrc_path):
        sys.exit("\n".join(report))
    print("Every source compiled: no spills, no serialised wgmma, no ignored setmaxnreg.")
