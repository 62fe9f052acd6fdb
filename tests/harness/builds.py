"""Whether an install in CI compiles for its own architectures, or reuses the clone's objects.

It compiles unless something shows that these very sources have: a stamp in `CI_STAMPS`, which
`.ci/run` sets once the clone's objects are fresh, or the revision that `CI_BASE` vouches for.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from build_support.toolkit import find_toolkit

INPUTS = (
    "csrc",
    "gemm_dispatch/backends/hopper/tiles.def",
    "gemm_dispatch/backends/mma/tiles.def",
    "build_support",
    "setup.py",
    "pyproject.toml",
    "MANIFEST.in",
)
_NAMES_THE_ARCHITECTURES = "tests/install/test_install.py"


class Build:
    """An install of a copy of `root`, for `architectures` if they need compiling."""

    def __init__(self, root, architectures, folder):
        stamps = os.environ.get("CI_STAMPS")
        self._stamp = stamps and Path(stamps, _fingerprint(root, architectures))
        self._evidence = stamps and (_as_in_base(root) or (self._stamp.exists() and "a stamp"))
        self.architectures, self.variables = architectures, {}
        if self._evidence:
            print(f"\nNot compiling for {', '.join(architectures)} again, given {self._evidence}")
            record = json.loads((root / "gemm_dispatch/_build.json").read_text())
            self.architectures = record["architectures"]
            self.variables = _reusing_compilers(root, folder)
        self.variables["TORCH_CUDA_ARCH_LIST"] = ";".join(self.architectures)

    def passed(self):
        if self._stamp and not self._evidence:
            self._stamp.parent.mkdir(parents=True, exist_ok=True)
            self._stamp.touch()


def _output_of(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout


def _cxx():
    return os.environ.get("CXX") or "c++"


def _fingerprint(root, architectures):
    toolkit = find_toolkit()
    assert toolkit, "CI needs an installed toolkit"
    compilers = [toolkit.nvcc], shlex.split(os.environ.get("CC") or "cc"), shlex.split(_cxx())
    facts = [architectures, *(_output_of(*compiler, "--version") for compiler in compilers)]
    facts += [os.environ.get(name) for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
    tops = [root / name for name in INPUTS]
    if cutlass := os.environ.get("CUTLASS_DIR"):
        tops.append(Path(cutlass, "include"))
    for top in tops:
        for path in [top, *sorted(top.rglob("*"))]:
            if path.is_file() and "__pycache__" not in path.parts:
                content = hashlib.sha256(path.read_bytes()).hexdigest()
                facts.append([str(path.relative_to(top.parent)), content])
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _as_in_base(root):
    if not (base := os.environ.get("CI_BASE")):
        return None
    paths = "--", *INPUTS, _NAMES_THE_ARCHITECTURES
    changed = _output_of("git", "diff", "--name-only", base, *paths, cwd=root)
    new = _output_of("git", "ls-files", "--others", "--exclude=__pycache__", *paths, cwd=root)
    return None if changed or new else f"CI_BASE={base}"


def _reusing_compilers(root, folder):
    script = Path(__file__).with_name("reusing_compiler.py")
    # -I keeps out the path of pip's build environment, which may be for another Python.
    start = [sys.executable, "-I", str(script), str(root), sysconfig.get_path("include")]
    variables = {}
    for variable, name, real in (
        ("PYTORCH_NVCC", "nvcc", shlex.quote(str(find_toolkit().nvcc))),
        ("CXX", "c++", _cxx()),
    ):
        variables[variable] = wrapper = folder / "compilers" / name
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(start)} {real} "$@"\n')
        wrapper.chmod(0o755)
    return variables
