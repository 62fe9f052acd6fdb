"""Measurements, and their CSV: a line for each variant of each contestant on each case."""

from __future__ import annotations

import csv
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cases import Case

OURS = "gemm_dispatch"
CANDIDATE = "candidate"
"""One of our kernels, run whether or not the dispatcher would choose it."""
EAGER = "eager"
"""The variant of `torch` that reads its offsets on the host, so that no graph can capture it."""
UNQUANTIZED = "unquantised"
"""Our layer on plain weights, as a rival of each quantised layer in its heat."""
INVARIANT = "invariant"
"""Our layer under `batch_invariant()`."""
WARM, MEAN = "warm", "mean"
"""Beside our median at new sizes: that of a second call, and the mean of the first."""
PEERS = ("deepgemm", "vllm", "triton_kernels", "marlin", "humming")
CONTESTANTS = ("loop", "torch", *PEERS, INVARIANT, OURS)


@dataclass(frozen=True)
class Record:
    case: Case
    contestant: str
    variant: str = ""
    """Our kernel's name, or a peer's settings."""
    us: float | None = None
    floor_us: float | None = None
    estimate_us: float | None = None
    source: str = ""
    """What chose our kernel."""
    scratch_bytes: int | None = None
    error: str = ""
    """Why there is no time."""
    card: str = ""
    versions: str = ""
    command: str = ""

    @property
    def name(self) -> str:
        return f"{self.contestant}/{self.variant}".rstrip("/")


_CASE_FIELDS = dataclasses.fields(Case)
_OWN_FIELDS = dataclasses.fields(Record)[1:]
_COLUMNS = [field.name for field in (*_CASE_FIELDS, *_OWN_FIELDS)]
_PARSERS: dict[object, Callable[[str], Any]] = {
    "str": str,
    "int": int,
    "int | None": lambda text: int(text) if text else None,
    "float | None": lambda text: float(text) if text else None,
}


def append(path: Path, records: Iterable[Record]) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        earlier = path.read_text(encoding="utf-8-sig")
        if not earlier:
            writer.writerow(_COLUMNS)
        elif next(csv.reader(earlier.splitlines())) != _COLUMNS:
            raise ValueError(f"{path} has other columns than this version's; name another file")
        elif not earlier.endswith("\n"):
            file.write("\n")
        for record in records:
            case, *own = dataclasses.astuple(record)
            writer.writerow([*case, *(round(v, 3) if isinstance(v, float) else v for v in own)])


def read(path: Path) -> list[Record]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        lines = csv.reader(file)
        if next(lines, []) != _COLUMNS:
            raise ValueError(f"{path} is not a benchmark's CSV: expected {', '.join(_COLUMNS)}")
        try:
            return [_parse(line) for line in lines if line]
        except ValueError as error:
            raise ValueError(f"{path}, line {lines.line_num}: {error}") from None


def _parse(line: list[str]) -> Record:
    if len(line) != len(_COLUMNS):
        raise ValueError(f"expected {len(_COLUMNS)} columns, got {len(line)}")
    cells = zip((*_CASE_FIELDS, *_OWN_FIELDS), line, strict=True)
    values = [_PARSERS[field.type](cell) for field, cell in cells]
    return Record(Case(*values[: len(_CASE_FIELDS)]), *values[len(_CASE_FIELDS) :])
