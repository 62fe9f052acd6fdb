"""What a suite's records add up to, as Markdown that also reads well in a terminal."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from benchmarks.cases import SCALE, Case
from benchmarks.records import (
    CANDIDATE,
    CONTESTANTS,
    EAGER,
    INVARIANT,
    MEAN,
    OURS,
    PEERS,
    UNQUANTIZED,
    WARM,
    Record,
)

FLOOR, BEST_PEER = "floor", "best peer"


@dataclass(frozen=True)
class Row:
    """All the records of one case."""

    case: Case
    records: Sequence[Record]

    def best(self, contestant: str) -> Record | None:
        names = PEERS if contestant == BEST_PEER else (contestant,)
        timed = [record for record in self.records if record.contestant in names and record.us]
        return min(timed, key=lambda record: record.us or 0, default=None)

    def us(self, contestant: str) -> float | None:
        if contestant == FLOOR:
            return next((record.floor_us for record in self.records if record.floor_us), None)
        best = self.best(contestant)
        return best.us if best else None

    def speedup(self, over: str, of: str = OURS) -> float | None:
        theirs, ours = self.us(over), self.us(of)
        return theirs / ours if theirs and ours else None

    @property
    def candidates(self) -> list[Record]:
        """The heuristic's choice first."""
        found = [record for record in self.records if record.contestant == CANDIDATE]
        return sorted(found, key=lambda record: record.estimate_us or 0)


def rows_of(records: Iterable[Record]) -> list[Row]:
    by_case = collections.defaultdict(list)
    for record in records:
        by_case[record.case].append(record)
    return [Row(case, found) for case, found in by_case.items()]


def mean_speedup(rows: Iterable[Row], over: str, of: str = OURS) -> float | None:
    """The geometric mean over the rows where both have a time."""
    ratios = [ratio for row in rows if (ratio := row.speedup(over, of))]
    return statistics.geometric_mean(ratios) if ratios else None


def number(value: float | None, digits: int) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def table(lines: Sequence[Sequence[str]]) -> str:
    """The first line is the heading. A column of numbers is aligned to the right."""
    columns = list(zip(*lines, strict=True))
    widths = [max(3, *map(len, column)) for column in columns]
    numeric = [not any(map(str.isalpha, "".join(column[1:]))) for column in columns]
    rule = [
        "-" * (w - 1) + (":" if right else "-") for w, right in zip(widths, numeric, strict=True)
    ]

    def text(line: Sequence[str]) -> str:
        cells = zip(line, widths, numeric, strict=True)
        return f"| {' | '.join(c.rjust(w) if right else c.ljust(w) for c, w, right in cells)} |"

    return "\n".join(map(text, [lines[0], rule, *lines[1:]]))


def summarise(rows: Sequence[Row]) -> str:
    """`rows` are of one suite."""
    parts = _OPENINGS.get(rows[0].case.suite, _speedups)(rows)
    return "\n\n".join(filter(None, [*parts, _sources(rows), _heuristic(rows), _failures(rows)]))


def progress(row: Row) -> str:
    entered = {record.contestant for record in row.records}
    names = [name for name in (FLOOR, *CONTESTANTS) if row.us(name) or name in entered]
    line = f"{row.case!s:<30}" + "".join(f" {name} {number(row.us(name), 1)}" for name in names)
    if ours := row.best(OURS):
        line += f" ({ours.variant})"
    if gain := row.speedup(UNQUANTIZED):
        line += f" {gain:.2f}× {UNQUANTIZED}"
    timings = (f"{c.variant} {number(c.us, 1)} ~{number(c.estimate_us, 0)}" for c in row.candidates)
    return line + (f"\n    {', '.join(timings)}" if row.candidates else "")


def _means_and_worst(rows: Sequence[Row], parts: Iterable[Sequence[Row]], over: str) -> list[str]:
    """Each part's mean speed-up, how many of `rows` have one, and the worst; none if none has."""
    ratios = {row.case: ratio for row in rows if (ratio := row.speedup(over))}
    if not ratios:
        return []
    means = [number(mean_speedup(part, over), 3) for part in parts]
    worst = min(ratios, key=ratios.__getitem__)
    return [*means, f"{len(ratios)}/{len(rows)}", number(ratios[worst], 3), str(worst)]


def _speedups(rows: Sequence[Row]) -> list[str]:
    counts = sorted({row.case.tokens for row in rows})
    columns = {str(n): [row for row in rows if row.case.tokens == n] for n in counts}
    lines = [["tokens", *columns, "all", "rows", "worst", "worst row"]]
    for over in (FLOOR, "loop", "torch", *PEERS, BEST_PEER, INVARIANT):
        if cells := _means_and_worst(rows, (*columns.values(), rows), over):
            lines.append([over, *cells])
    if len(lines) == 1:
        return []
    text = f"Each one's time ÷ {OURS}'s, as geometric means; over 1 is a win."
    if any(record.variant == EAGER for row in rows for record in row.records):
        text += " torch has no grouped kernel here, so its times include the host's work."
    return [text, table(lines)]


def _formats(rows: Sequence[Row]) -> list[str]:
    counts = sorted({row.case.tokens for row in rows})
    lines = [["format", "over", *map(str, counts), "all", "rows", "worst", "worst row"]]
    for format in dict.fromkeys(row.case.format for row in rows if row.case.format):
        own = [row for row in rows if row.case.format == format]
        columns = [[row for row in own if row.case.tokens == n] for n in counts]
        for over in (FLOOR, UNQUANTIZED, *PEERS, BEST_PEER):
            if cells := _means_and_worst(own, (*columns, own), over):
                lines.append([format, over, *cells])
    text = f"Each one's time ÷ the format's, as geometric means by tokens; {UNQUANTIZED} is ours."
    return [text, table(lines)] if len(lines) > 1 else []


def _int8(rows: Sequence[Row]) -> list[str]:
    lines = [["call", FLOOR, "torch", OURS, "× torch"]]
    for row in rows:
        times = [number(row.us(name), 1) for name in (FLOOR, "torch", OURS)]
        lines.append([str(row.case), *times, number(row.speedup("torch"), 2)])
    return ["Times in µs. torch is `_int_mm`, then a multiplication by any scales.", table(lines)]


def _host(rows: Sequence[Row]) -> list[str]:
    lines = [["call", "kernel", "group_gemm", "torch.mm", "ratio"]]
    for row in rows:
        ours = row.best(OURS)
        times = [number(row.us(name), 1) for name in (OURS, "torch")]
        ratio = number(row.speedup(OURS, of="torch"), 2)
        lines.append([str(row.case), ours.variant if ours else "–", *times, ratio])
    return ["Host time of a warm eager call, in µs; a ratio under 1 is a win.", table(lines)]


def _new_sizes(rows: Sequence[Row]) -> list[str]:
    lines = [["call", "chosen by", "warm", "first", "more", "first, mean"]]
    for row in rows:
        ours, warm, first = row.best(OURS), row.us(WARM), row.us(OURS)
        times = warm, first, first - warm if first and warm else None, row.us(MEAN)
        lines.append([row.case.gemm, ours.source if ours else "–", *(number(t, 1) for t in times)])
    return [
        "Median host time, in µs, of the first call at a size and of the next.",
        table(lines),
    ]


def _scaling(rows: Sequence[Row]) -> list[str]:
    lines = [["GEMM", "tokens", "µs", f"µs at {SCALE}×", "ratio", "scratch", f"at {SCALE}×"]]
    by_case, ratios = {row.case: row for row in rows}, []
    for small in rows:
        if large := by_case.get(replace(small.case, tokens=SCALE * small.case.tokens)):
            before, after = small.us(OURS), large.us(OURS)
            ratio = after / before if before and after else None
            ratios += [ratio] if ratio else []
            ours = [row.best(OURS) for row in (small, large)]
            scratch = [number(record.scratch_bytes if record else None, 0) for record in ours]
            times = [number(before, 1), number(after, 1), number(ratio, 2)]
            lines.append([small.case.gemm, str(small.case.tokens), *times, *scratch])
    text = f"{SCALE} times the tokens. Scratch is the bytes taken beyond the output."
    if ratios:
        mean = statistics.geometric_mean(ratios)
        text += f" The ratio's geometric mean is {mean:.2f} and its worst is {max(ratios):.2f}."
    return [text, table(lines)]


_OPENINGS: dict[str, Callable[[Sequence[Row]], list[str]]] = {
    "quantized-layer": _formats,
    "int8": _int8,
    "host": _host,
    "new-size": _new_sizes,
    "scaling": _scaling,
}


def _sources(rows: Sequence[Row]) -> str:
    timed = filter(None, (row.best(OURS) for row in rows))
    sources = collections.Counter(ours.source for ours in timed if ours.source)
    counted = ", ".join(f"{source} {count}" for source, count in sources.most_common())
    return counted and f"Rows by what chose the kernel: {counted}."


def _heuristic(rows: Sequence[Row]) -> str:
    losses = {}
    for row in rows:
        best = row.best(CANDIDATE)
        if best and best.us and (chosen := row.candidates[0]).us:
            losses[f"{row.case}: {chosen.variant}, not {best.variant}"] = chosen.us / best.us
    if not losses:
        return ""
    mean, worst = statistics.geometric_mean(losses.values()), max(losses, key=losses.__getitem__)
    text = f"The heuristic's kernel takes {mean:.3f}× the best candidate's time"
    text += f" over {len(losses)} rows"
    text += f", and {losses[worst]:.3f}× at worst ({worst})." if losses[worst] > 1 else "."
    for over in ("torch", BEST_PEER):
        if speedup := mean_speedup(rows, over, of=CANDIDATE):
            text += f" The best candidate is {speedup:.3f}× as fast as {over}."
    return text


def _failures(rows: Sequence[Row]) -> str:
    by_name = collections.defaultdict(list)
    for record in (record for row in rows for record in row.records if record.error):
        by_name[record.name].append(record)
    lines = []
    for name, records in by_name.items():
        others = len({record.case for record in records}) - 1
        where = f"{records[0].case}" + (f" and {others} more" if others else "")
        lines.append(f"- `{name}` has no time on {where}: {records[0].error}")
    return "\n".join(lines)
