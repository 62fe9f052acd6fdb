"""Markdown with every row of every suite, wins and losses alike."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from benchmarks.records import CONTESTANTS, OURS, UNQUANTIZED, Record
from benchmarks.summary import BEST_PEER, FLOOR, Row, number, rows_of, summarise, table

_TITLES = {
    "grid": "The GEMM grid",
    "off-grid": "Off the grid",
    "layer": "The layer grid",
    "fp8": "FP8 GEMMs",
    "masked": "Masked GEMMs",
    "quantized-layer": "Quantised layers",
    "uneven": "Uneven routing",
    "int8": "INT8 GEMMs",
    "dense": "Dense GEMMs",
    "permute102": "The permuted batched GEMM",
    "prenorm": "The pre-norm GEMM",
    "host": "Host time",
    "new-size": "Host time at a new size",
    "scaling": "Scaling",
}


def sections(records: Iterable[Record]) -> dict[str, list[Row]]:
    """By title. Times from different cards, dtypes or routings are never averaged together."""
    found = collections.defaultdict(list)
    for record in records:
        case = record.case
        if case.suite not in _TITLES:
            raise ValueError(f"a row's suite is {case.suite!r:.40}, and there is no such suite")
        routing = f", {case.routing} routing" if case.routing else ""
        found[f"{_TITLES[case.suite]}: {record.card}, {case.dtype}{routing}"].append(record)
    return {title: rows_of(section) for title, section in found.items()}


def markdown(records: Iterable[Record], *, every_row: bool = True) -> str:
    parts = []
    for title, rows in sections(records).items():
        runs = dict.fromkeys((r.command, r.versions) for row in rows for r in row.records)
        parts += [f"## {title}", *(f"`{command}`, with {versions}." for command, versions in runs)]
        parts.append(summarise(rows))
        if every_row and rows[0].case.suite not in ("int8", "host", "new-size", "scaling"):
            parts += ["Times are in µs, and the fastest of each row is bold.", _times(rows)]
    return "\n\n".join(parts)


def _times(rows: Sequence[Row]) -> str:
    runners = (UNQUANTIZED, *CONTESTANTS)
    names = [name for name in (FLOOR, *runners) if any(row.us(name) for row in rows)]
    rivals = [n for n in ("torch", UNQUANTIZED, BEST_PEER) if any(row.speedup(n) for row in rows)]
    what = "layer" if rows[0].case.is_layer else "GEMM"
    lines = [[what, "tokens", *names, *(f"× {name}" for name in rivals), "kernel"]]
    for row in (row for row in rows if not row.case.is_yardstick):
        fastest = min(filter(None, map(row.us, runners)), default=None)
        times = [
            f"**{us:.1f}**" if us and us == fastest else number(us, 1) for us in map(row.us, names)
        ]
        speedups = [number(row.speedup(name), 2) for name in rivals]
        kernel = f"`{ours.variant}`" if (ours := row.best(OURS)) else "–"
        lines.append([row.case.gemm, str(row.case.tokens), *times, *speedups, kernel])
    return table(lines)
