"""Unpacks the peers from vLLM's and SGLang's wheels, without installing them."""

from __future__ import annotations

import fnmatch
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.peers.triton_moe import FP8_BLOCK_CONFIGS

REQUIREMENTS = {"vllm": "vllm==0.26.0", "sglang": "sglang==1.0.1"}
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
    ("sglang/kernels/ops/moe/", "sglang_moe", ("fused_moe_triton_kernels.py",)),
    (
        "sglang/srt/layers/moe/moe_runner/triton_utils/",
        "sglang_moe",
        ("fused_moe_triton_config.py", "configs/*device_name=NVIDIA_H[12]00*"),
    ),
)
# Two thirds of the headers, which DeepGEMM's Hopper kernels do not include, and the tiles for
# formats that are not raced.
_UNUSED = re.compile(
    r"include/(cutlass/(gemm|conv|epilogue|transform)/|cute/(atom/|.*sparse))"
    rf"|(?!{re.escape(FP8_BLOCK_CONFIGS)}),dtype="
)


def _unpack(package: str, wheel: Path, folder: Path) -> None:
    expected = REQUIREMENTS[package]
    if not zipfile.is_zipfile(wheel):
        raise ValueError(f"{wheel} is not a wheel; expected one of {expected}")
    with zipfile.ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/")]
        files = [name for name in files if not _UNUSED.search(name)]
        for prefix, target, patterns in (part for part in _PARTS if part[0].startswith(package)):
            inside = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
            for pattern in patterns:
                if not (names := fnmatch.filter(inside, pattern)):
                    raise ValueError(f"{wheel} has no {prefix}{pattern}; expected {expected}")
                for name in names:
                    path = folder / target / name
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(archive.read(prefix + name))


def _download(package: str, folder: str) -> Path:
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, "--dest", folder, REQUIREMENTS[package]], check=False).returncode:
        raise ValueError(f"pip could not download {REQUIREMENTS[package]}")
    return next(Path(folder).glob(f"{package}-*.whl"))


def fetch(folder: Path, wheels: Sequence[Path] = ()) -> None:
    """Downloads with pip each wheel that it is not given."""
    given = {wheel.name.partition("-")[0]: wheel for wheel in wheels}
    if unknown := given.keys() - REQUIREMENTS.keys():
        raise ValueError(f"{given[unknown.pop()]} is not named as a wheel of vllm or sglang is")
    unpacked = []
    with tempfile.TemporaryDirectory() as scratch:
        for package in REQUIREMENTS:
            wheel = given.get(package) or _download(package, scratch)
            _unpack(package, wheel, folder)
            unpacked.append(f"{wheel.name}\n")
    (folder / "WHEEL").write_text("".join(unpacked))
