"""The Hopper kernel's mainloops, and the variants that `tiles.def` lists for them."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from gemm_dispatch.backends.contract import BF12, FP8, NIBBLES_FP8, PLAIN, FormatPair
from gemm_dispatch.backends.native.extension import kernels


class Mainloop(NamedTuple):
    formats: Collection[FormatPair]
    flop_cost: float
    """Against 16-bit operands, and less what widening hides."""
    widening_cost: float = 0
    """Of each weight, against `int4`'s."""
    suffix: str = ""
    """Of its variants' names. A second mainloop for the same formats needs one."""


MAINLOOPS = {
    "kWgmma": Mainloop([PLAIN], 1),
    "kFp8": Mainloop([pair for pair in FP8 if pair != ("fp8", "fp8")], 0.6),
    "kWideFp8": Mainloop(FP8, 0.56, suffix="_wide"),
    "kRowFp8": Mainloop([("fp8", "fp8")], 0.6),
    "kInt8": Mainloop([("int8", "int8")], 0.5),
    "kNibble": Mainloop([("int4", None), ("mxfp4", None), ("nvfp4", None)], 0.5, 1),
    "kZeroPoint": Mainloop([("int4_zp", None)], 0.5, 1.08),
    "kNibbleFp8": Mainloop(NIBBLES_FP8, 0.3, 0.8),
    "kBf12": Mainloop([BF12], 0.8, 0.3),
}


class Variant(NamedTuple):
    mainloop: str
    rows: int
    cols: int
    crew: int
    """The consumers on a multiprocessor."""
    multicast: int = 1
    k_split: int = 1
    on_demand: bool = False
    """Whether blocks draw their tiles from a counter, rather than take them in turn."""
    is_copied: bool = False
    """Whether a layer's first GEMM gets its rows in order, and so gathers none."""

    @property
    def name(self) -> str:
        cluster = "_multicast" * (self.multicast > 1) + f"_split{self.k_split}" * (self.k_split > 1)
        tile = f"{self.rows}x{self.cols}{MAINLOOPS[self.mainloop].suffix}"
        return tile + cluster + "_dynamic" * self.on_demand + "_copied" * self.is_copied

    @property
    def blocks(self) -> int:
        """Of a cluster."""
        return self.multicast * self.k_split

    @property
    def resident(self) -> int:
        """The blocks on a multiprocessor."""
        return -(-self.crew * _SLAB // max(self.cols, _SLAB))


_WAYS: dict[str, dict[str, Any]] = {
    "kNoOther": {},
    "kDynamic": {"on_demand": True},
    "kMulticast": {"multicast": 2, "on_demand": True},
    "kSplit2": {"k_split": 2},
    "kSplit4": {"k_split": 4},
}
_COPIED = {"kCopied"}
_SLAB = 64
_LINE = re.compile(
    r"^TILE\((\w+), *(\d+), *(\d+),[\d, ]+(\d), *([\w |]+), *([\w |]+)\)", re.MULTILINE
)


def listed(text: str) -> list[tuple[Variant, set[str]]]:
    """Each variant, and its uses."""
    found = []
    for mainloop, rows, cols, crew, given, ways in _LINE.findall(text):
        uses = set(re.findall(r"\w+", given))
        for way in ({}, *(_WAYS[name] for name in re.findall(r"\w+", ways))):
            variant = Variant(mainloop, int(rows), int(cols), int(crew), **way)
            found += [(variant, uses - _COPIED), (variant._replace(is_copied=True), uses & _COPIED)]
    return [(variant, uses) for variant, uses in found if uses]


LISTED = listed(Path(__file__).with_name("tiles.def").read_text())
FORMATS = {pair for mainloop in MAINLOOPS.values() for pair in mainloop.formats}


@functools.cache
def variants(
    formats: FormatPair, *uses: str, most_blocks: int = 4, splits_k: bool = True
) -> dict[str, Variant]:
    """By name, those that have one of `uses`."""
    return {
        variant.name: variant
        for variant, own_uses in LISTED
        if formats in MAINLOOPS[variant.mainloop].formats and own_uses.intersection(uses)
        if variant.blocks <= most_blocks and (splits_k or variant.k_split == 1)
    }


@functools.cache
def native_variant(variant: Variant) -> Any:
    mainloop, rows, cols, _, *ways = variant
    return kernels().HopperVariant(getattr(kernels().HopperMainloop, mainloop), rows, cols, *ways)
