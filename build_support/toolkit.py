"""Finds a CUDA compiler: an installed toolkit, or else NVIDIA's wheels."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from build_support import REINSTALL, BuildError, NoKernels, say
from build_support.corex import Corex
from build_support.machine import Version, answer_of, dotted, driver_version, visible_cards

_OLDEST_TOOLKIT = (12, 4)
_OLDEST_WHEELS = (13, 0)  # the CUDA 12 wheels have no nvcc
_LOCAL = Path("/usr/local")
_OFF = ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: Version
    include_dirs: tuple[Path, ...]
    library_dirs: tuple[Path, ...]

    def has_header(self, name: str) -> bool:
        return any((folder / name).exists() for folder in self.include_dirs)

    def capabilities(self) -> list[Version]:
        numbers = re.findall(r"compute_(\d+)(\d)\b", answer_of(self.nvcc, "--list-gpu-arch"))
        return sorted((int(major), int(minor)) for major, minor in numbers)


def inspect_nvcc(nvcc: Path) -> Toolkit:
    """Asks nvcc where its toolkit is. Its own path does not tell: it may be a wrapper script."""
    if nvcc.resolve().name == "nvcc":
        nvcc = nvcc.resolve()  # through a symlink, nvcc does not find its own files
    answer = answer_of(nvcc, "--version")
    release = re.search(r"release (\d+)\.(\d+)", answer)
    if release is None:
        raise BuildError(f"`{nvcc} --version` names no release: {answer.strip()}")

    dry_run = answer_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", dry_run, re.MULTILINE))
    top = Path(settings.get("_HERE_", nvcc.parent)).parent

    def folders(setting: str, flag: str, usual: list[Path]) -> tuple[Path, ...]:
        words = shlex.split(settings.get(setting, ""))
        named = [Path(word.removeprefix(flag)) for word in words if word.startswith(flag)]
        return tuple(dict.fromkeys(path.resolve() for path in named + usual if path.is_dir()))

    return Toolkit(
        nvcc,
        (int(release[1]), int(release[2])),
        folders("INCLUDES", "-I", [top / "include"]),
        folders("LIBRARIES", "-L", [top / "lib64", top / "lib"]),
    )


def find_toolkit() -> Toolkit | Corex | None:
    """The installed toolkit, or None if NVIDIA's wheels can stand in for it; else `NoKernels`."""
    if sys.platform != "linux":
        raise NoKernels("they build only on Linux")
    if os.environ.get("GEMM_DISPATCH_SKIP_KERNELS", "").strip().lower() not in _OFF:
        raise NoKernels(
            "GEMM_DISPATCH_SKIP_KERNELS was set, as scripts/run does until it sees a card or "
            f"TORCH_CUDA_ARCH_LIST; to build them yourself, unset it and {REINSTALL}"
        )
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        places = [f"{home}/bin"]
        lack = f"CUDA_HOME or CUDA_PATH names {home}, which has no bin/nvcc"
    else:
        places = [*os.get_exec_path(), *_usual_places()]
        lack = f"there is no nvcc on PATH or in {_LOCAL}/cuda"

    too_new = None
    for place in filter(None, places):
        if corex := Corex.owning(Path(place)):
            return corex
        if not (nvcc := shutil.which("nvcc", path=place)):
            continue
        toolkit = inspect_nvcc(Path(nvcc))
        if toolkit.version < _OLDEST_TOOLKIT:
            lack = f"{nvcc} is CUDA {dotted(toolkit.version)}"
        elif reason := _why_too_new(toolkit):
            too_new = too_new or reason
        else:
            if too_new:
                say(f"{too_new}; using {nvcc}, which is CUDA {dotted(toolkit.version)}")
            return toolkit

    obstacle = _why_no_wheels()
    if too_new and obstacle:
        # Not `NoKernels`: pip shows a build's output only if it fails.
        raise BuildError(
            f"{too_new}, so the kernels would not load. Update the driver, or point CUDA_HOME at "
            f"a toolkit, {dotted(_OLDEST_TOOLKIT)} or newer, of the driver's major version. To "
            "build for another machine, set TORCH_CUDA_ARCH_LIST and an empty "
            "CUDA_VISIBLE_DEVICES. To install without kernels, set GEMM_DISPATCH_SKIP_KERNELS=1"
        )
    if obstacle:
        raise NoKernels(
            f"{lack}, and {obstacle}; "
            f"install CUDA toolkit {dotted(_OLDEST_TOOLKIT)} or newer, then {REINSTALL}"
        )
    if too_new:
        say(f"{too_new}; using NVIDIA's nvcc wheels")
    return None


def _usual_places() -> list[str]:
    """After the defaults come the toolkits installed beside them, the newest first."""
    beside = sorted(
        _LOCAL.glob("cuda-*"),
        key=lambda home: [int(number) for number in re.findall(r"\d+", home.name)],
        reverse=True,
    )
    return [str(home / "bin") for home in (_LOCAL / "corex", _LOCAL / "cuda", *beside)]


def _why_too_new(toolkit: Toolkit) -> str | None:
    """A driver runs every toolkit of its major version. With no card, the build is not for it."""
    driver = driver_version()
    if driver is None or toolkit.version[0] <= driver[0] or not visible_cards():
        return None
    return (
        f"{toolkit.nvcc} is CUDA {dotted(toolkit.version)}, "
        f"but the driver runs only CUDA {dotted(driver)}"
    )


def _why_no_wheels() -> str | None:
    driver = driver_version()
    if driver is None:
        return "there is no NVIDIA driver"
    if driver < _OLDEST_WHEELS:
        return f"the driver runs CUDA {dotted(driver)} while NVIDIA's nvcc wheels need " + dotted(
            _OLDEST_WHEELS
        )
    if not has_host_compiler():
        return "NVIDIA's nvcc wheels need g++, which is missing"
    return None


def has_host_compiler() -> bool:
    return shutil.which(shlex.split(os.environ.get("CXX") or "c++")[0]) is not None
