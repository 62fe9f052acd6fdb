"""Decides which files of `csrc/` are compiled, and for which architectures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from build_support import BuildError
from build_support.architectures import AMPERE, HOPPER, Architecture

Targets = tuple[Architecture, ...]

_FEATURE_OF_FOLDER = {
    ".": None,
    "common": None,
    "hgemm": None,
    "moe": None,
    "quant": None,
    "cublas": "cublas",
    "cutlass": "ampere",
    "gemv": "ampere",
    "mma": "ampere",
    "prenorm": "ampere",
    "hopper": "hopper",
}


@dataclass(frozen=True)
class Selection:
    features: list[str]  # each defines GEMM_DISPATCH_WITH_<FEATURE>
    sources: dict[Targets, list[Path]]


def _feature_of(source: Path) -> str | None:
    folder = source.parts[0] if len(source.parts) > 1 else "."
    if folder not in _FEATURE_OF_FOLDER:
        raise BuildError(f"csrc/{folder} is not listed in build_support/sources.py")
    return _FEATURE_OF_FOLDER[folder]


def portable_sources(csrc: Path, with_cublas: bool) -> list[Path]:
    """What CoreX builds: no PTX, no warp size, and nothing newer than CUDA 10.2."""
    names = ["bindings.cpp", "common/upload.cu", "hgemm/hgemm.cu"]
    if with_cublas:
        names += ["cublas/finish.cu", "cublas/gemm_ex.cpp", "cublas/library.cpp"]
    return [csrc / name for name in names]


def select_sources(csrc: Path, targets: Sequence[Architecture], with_cublas: bool) -> Selection:
    has_hopper = any(target.capability == HOPPER for target in targets)
    targets_of: dict[str | None, Targets] = {
        None: tuple(targets),
        "cublas": tuple(targets) if with_cublas else (),
        "ampere": tuple(target for target in targets if target.capability >= AMPERE),
        "hopper": (Architecture(HOPPER, suffix="a"),) if has_hopper else (),
    }
    sources: dict[Targets, list[Path]] = {}
    for source in sorted([*csrc.rglob("*.cu"), *csrc.rglob("*.cpp")]):
        if source_targets := targets_of[_feature_of(source.relative_to(csrc))]:
            sources.setdefault(source_targets, []).append(source)
    return Selection([name for name, built in targets_of.items() if name and built], sources)
