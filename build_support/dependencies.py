"""The wheels that compiling needs, and fixed paths for what is in them.

An isolated build unpacks its wheels in a new temporary folder each time, and ninja takes a new
path or date for a change. So headers and compilers are used from a copy that changes only when
their contents do.
"""

from __future__ import annotations

import filecmp
import os
import re
import shutil
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from build_support import BuildError
from build_support.corex import Corex
from build_support.toolkit import Toolkit, inspect_nvcc

_PYBIND11 = "pybind11>=2.12,<4"
_FOR_NVCC = ["torch>=2.8", "ninja", _PYBIND11]
_CUTLASS = "nvidia-cutlass==4.2.0.0"
# torch pins one release of cuda-toolkit; going through it gets a matching set of wheels.
_NVCC = "cuda-toolkit[cccl,crt,cublas,cudart,nvcc,nvvm]==13.*"
_NVCC_PARTS = ["cuda-cccl", "cuda-crt", "cuda-runtime", "cuda-nvcc", "nvvm"]


def _cublas_wheel(toolkit: Toolkit) -> str:
    return "nvidia-cublas-cu12" if toolkit.version[0] == 12 else "nvidia-cublas"


def build_requirements(toolkit: Toolkit | Corex | None) -> list[str]:
    """What to install in order to compile with `toolkit`, or without one."""
    if isinstance(toolkit, Corex):
        return [_PYBIND11]
    requirements = list(_FOR_NVCC)
    if not os.environ.get("CUTLASS_DIR"):
        requirements.append(_CUTLASS)
    if toolkit is None:
        requirements.append(_NVCC)
    elif not toolkit.has_header("cublas_v2.h"):
        requirements.append(f"{_cublas_wheel(toolkit)}=={toolkit.version[0]}.*")
    return requirements


def mirror(files: Iterable[tuple[str, Path]], folder: Path) -> Path:
    """Makes `folder` hold just `files`, by relative name, and touches none that already match."""
    wanted = {folder / name: source for name, source in files}
    for path in list(folder.rglob("*")):
        if path.is_file() and path not in wanted:
            path.unlink()
    for path, source in wanted.items():
        if not (path.exists() and filecmp.cmp(source, path, shallow=False)):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, path)
    return folder


def _wheel_files(wheel: str, pattern: str) -> list[tuple[str, Path]]:
    """The wheel's files that match `pattern`, each named by its group; none without the wheel."""
    try:
        files = metadata.files(wheel) or []
    except metadata.PackageNotFoundError:
        return []
    matches = ((re.fullmatch(pattern, str(file)), file) for file in files)
    return [(match[1], Path(file.locate())) for match, file in matches if match]


def _required_files(wheel: str, pattern: str, requirement: str) -> list[tuple[str, Path]]:
    files = _wheel_files(wheel, pattern)
    if not files:
        raise BuildError(f"a build without isolation needs `pip install '{requirement}'` first")
    return files


def toolkit_from_wheels(cache: Path) -> Toolkit:
    files = [
        file
        for part in _NVCC_PARTS
        for file in _required_files(f"nvidia-{part}", r"nvidia/cu13/(.+)", _NVCC)
    ]
    return inspect_nvcc(mirror(files, cache / "cuda") / "bin/nvcc")


def pybind11_headers(cache: Path) -> Path:
    files = _required_files("pybind11", r"pybind11/include/(.+)", "pybind11")
    return mirror(files, cache / "pybind11")


def cutlass_headers(cache: Path) -> Path:
    if checkout := os.environ.get("CUTLASS_DIR"):
        include = Path(checkout).resolve() / "include"
        if not (include / "cutlass/version.h").exists():
            raise BuildError(f"CUTLASS_DIR is {checkout}, which has no include/cutlass/version.h")
        return include
    files = _required_files("nvidia-cutlass", r"cutlass_library/source/include/(.+)", _CUTLASS)
    return mirror(files, cache / "cutlass")


def cutlass_version(include: Path) -> str:
    header = (include / "cutlass/version.h").read_text()
    return ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header))


def cublas_headers(toolkit: Toolkit, cache: Path) -> Path | None:
    """The toolkit's, else the wheel's: those alone, for its neighbours would hide the toolkit's."""
    for folder in toolkit.include_dirs:
        if (folder / "cublas_v2.h").exists():
            return folder
    pattern = rf"nvidia/(?:cublas|cu{toolkit.version[0]})/include/(cublas.*\.h)"
    files = _wheel_files(_cublas_wheel(toolkit), pattern)
    return mirror(files, cache / "cublas") if files else None
