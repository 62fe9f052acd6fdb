"""Unpacks the peers from vLLM's wheel, without installing it."""

from __future__ import annotations

import fnmatch
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

REQUIREMENT = "vllm==0.26.0"
"""Built for torch 2.11 and CUDA 13, which DeepGEMM's binary needs."""

_ABI = f"cpython-{sys.version_info.major}{sys.version_info.minor}"
# The folder in the wheel, the folder it becomes, and which of its files are needed.
_PARTS = (
    ("vllm/third_party/deep_gemm/", "deep_gemm", ("*.py", f"_C.{_ABI}-*", "include/*")),
    ("vllm/third_party/triton_kernels/", "triton_kernels", ("*.py",)),
    (
        "vllm/model_executor/layers/fused_moe/",
        "vllm_moe",
        ("fused_moe.py", "configs/*device_name=NVIDIA_H[12]00*"),
    ),
)
# Two thirds of the size, and nothing that DeepGEMM's Hopper kernels include.
_UNUSED = re.compile(r"include/(cutlass/(gemm|conv|epilogue|transform)/|cute/(atom/|.*sparse))")


def _unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/")]
        files = [name for name in files if not _UNUSED.search(name)]
        for prefix, target, patterns in _PARTS:
            inside = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
            for pattern in patterns:
                if not (names := fnmatch.filter(inside, pattern)):
                    raise ValueError(f"{wheel} has no {prefix}{pattern}; expected {REQUIREMENT}")
                for name in names:
                    path = folder / target / name
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(archive.read(prefix + name))
    (folder / "WHEEL").write_text(wheel.name + "\n")


def fetch(folder: Path, wheel: Path | None = None) -> None:
    """Downloads the wheel with pip, unless given it."""
    with tempfile.TemporaryDirectory() as scratch:
        if wheel is None:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            if subprocess.run([*pip, "--dest", scratch, REQUIREMENT], check=False).returncode:
                raise ValueError(f"pip could not download {REQUIREMENT}")
            wheel = next(Path(scratch).glob("vllm-*.whl"))
        if not zipfile.is_zipfile(wheel):
            raise ValueError(f"{wheel} is not a wheel; expected one of {REQUIREMENT}")
        _unpack(wheel, folder)
