"""The tiles that `tiles.def` lists for the `mma` kernel's mainloops."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

from gemm_dispatch.backends.contract import BF12, FP8, NIBBLES, NIBBLES_FP8, PLAIN, FormatPair

MAINLOOPS: dict[FormatPair, str] = {
    **dict.fromkeys([PLAIN, ("int8", "int8")], "kPlain"),
    **dict.fromkeys(NIBBLES, "kNibble"),
    BF12: "kBf12",
    **dict.fromkeys([*FP8, *NIBBLES_FP8], "kFp8"),
}
_BAND, _HEIGHTS = 16, 4


class Tile(NamedTuple):
    """As `csrc/mma/tilings.h` explains it."""

    mainloop: str
    rows: int
    cols: int
    line: int
    down: int
    across: int
    resident: int
    kilobytes: int

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.cols}"

    @property
    def row_step(self) -> int:
        """What its rows are rounded up to."""
        band = self.down * _BAND
        return band * -(-self.rows // (band * _HEIGHTS))


LISTED = [
    Tile(mainloop, *map(int, numbers.split(",")))
    for mainloop, numbers in re.findall(
        r"^TILE\((\w+),(.+)\)", Path(__file__).with_name("tiles.def").read_text(), re.MULTILINE
    )
]


@functools.cache
def variants(formats: FormatPair, kilobytes: int) -> dict[str, Tile]:
    """By name, those for a card that gives a block so much shared memory."""
    return {
        tile.name: tile
        for tile in LISTED
        if tile.mainloop == MAINLOOPS[formats] and tile.kilobytes <= kilobytes
    }
