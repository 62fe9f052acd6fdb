"""Chooses the GPU architectures to compile for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from build_support import REINSTALL, BuildError, NoKernels
from build_support.machine import Version, dotted, visible_cards

AMPERE = (8, 0)
HOPPER = (9, 0)

_FAMILIES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


@dataclass(frozen=True, order=True)
class Architecture:
    capability: Version
    ptx: bool = False  # also embed PTX, which the driver can compile for a newer card
    suffix: str = ""  # "a" unlocks instructions that no other architecture has

    def __str__(self) -> str:
        return dotted(self.capability) + self.suffix + ("+PTX" if self.ptx else "")

    def nvcc_flags(self) -> list[str]:
        number = f"{self.capability[0]}{self.capability[1]}{self.suffix}"
        kinds = ["sm", "compute"] if self.ptx else ["sm"]
        return [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]


def _merged(architectures: Iterable[Architecture]) -> list[Architecture]:
    # Sorting puts the entry with PTX last, so it is the one kept.
    return list({each.capability: each for each in sorted(architectures)}.values())


def parse_architectures(text: str) -> list[Architecture]:
    """Reads the syntax of `TORCH_CUDA_ARCH_LIST`. Suffixes are dropped: each source has its own."""
    architectures = []
    for word in re.findall(r"[^;,\s]+", text):
        if word in _FAMILIES:
            architectures += parse_architectures(_FAMILIES[word])
        elif match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", word):
            architectures.append(Architecture((int(match[1]), int(match[2])), bool(match[3])))
        else:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST has {word!r}; expected entries like 8.0, 9.0+PTX or "
                f"one of {', '.join(_FAMILIES)}"
            )
    return _merged(architectures)


def architectures_for(cards: Sequence[Version], supported: Sequence[Version]) -> list[Architecture]:
    """Serves each card that nvcc can: one newer than nvcc gets PTX. With no card, Hopper."""
    if not cards:
        return [Architecture(HOPPER, ptx=True)]
    architectures = []
    for card in cards:
        if older := [capability for capability in supported if capability <= card]:
            architectures.append(Architecture(max(older), ptx=card not in supported))
    if not architectures:
        raise NoKernels(
            f"this nvcc needs compute capability {dotted(min(supported))} and the newest card has "
            f"{dotted(max(cards))}; point CUDA_HOME at an older toolkit, then {REINSTALL}"
        )
    return _merged(architectures)


def target_architectures(supported: Sequence[Version]) -> list[Architecture]:
    """`TORCH_CUDA_ARCH_LIST`, or else the visible cards. `supported` is what nvcc knows."""
    requested = parse_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    for architecture in requested:
        if architecture.capability not in supported:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST asks for {architecture}, but this nvcc compiles only for "
                + ", ".join(map(dotted, supported))
            )
    return requested or architectures_for(visible_cards(), supported)
