"""Unpacks the GEMMs' peers from vLLM's wheel, without installing it."""

from __future__ import annotations

import fnmatch
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.peers.triton_moe import FP8_BLOCK_CONFIGS

REQUIREMENT = "vllm==0.26.0"
"""That vLLM is built for torch 2.11 and CUDA 13, which DeepGEMM's binary needs."""

_ABI = f"cpython-{sys.version_info.major}{sys.version_info.minor}"
# The folder in the wheel, the folder it becomes, and which of its files are needed.
_PARTS = (
    ("vllm/third_party/deep_gemm/", "deep_gemm", ("*.py", f"_C.{_ABI}-*", "include/*")),
    ("vllm/third_party/triton_kernels/", "triton_kernels", ("*.py",)),
    (
        "vllm/model_executor/layers/fused_moe/",
        "vllm_moe",
        ("fused_moe.py", "utils.py", "configs/*device_name=NVIDIA_H[12]00*"),
    ),
)
# Two thirds of the headers, which DeepGEMM's Hopper kernels do not include, and the tiles for
# formats that are not raced.
_UNUSED = re.compile(
    r"include/(cutlass/(gemm|conv|epilogue|transform)/|cute/(atom/|.*sparse))"
    rf"|(?!{re.escape(FP8_BLOCK_CONFIGS)}),dtype="
)


def _unpack(wheel: Path, folder: Path) -> None:
    if not zipfile.is_zipfile(wheel):
        raise ValueError(f"{wheel} is not a wheel; expected one of {REQUIREMENT}")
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


def _download(folder: str) -> Path:
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, "--dest", folder, REQUIREMENT], check=False).returncode:
        raise ValueError(f"pip could not download {REQUIREMENT}")
    return next(Path(folder).glob("vllm-*.whl"))


def fetch(folder: Path, wheel: Path | None = None) -> None:
    """Downloads the wheel with pip, unless it is given."""
    with tempfile.TemporaryDirectory() as scratch:
        wheel = wheel or _download(scratch)
        _unpack(wheel, folder)
    (folder / "WHEEL").write_text(f"{wheel.name}\n")
