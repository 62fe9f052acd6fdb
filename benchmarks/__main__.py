"""Races gemm_dispatch against torch and its peers. Run it from the repository's root."""

from __future__ import annotations

import argparse
import collections
import itertools
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import records
from benchmarks.cases import MODELS, SUITES, Case, Heat, Subset
from benchmarks.floor import PEAKS, Peak
from benchmarks.lineup import Lineup
from benchmarks.peers.fetch import REQUIREMENT, fetch
from benchmarks.race import Fault, Track
from benchmarks.records import CONTESTANTS, OURS, Record
from benchmarks.report import markdown, sections
from benchmarks.run import run
from benchmarks.warm import warm
from gemm_dispatch.dispatch.table_key import schemes
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.commands import complain
from gemm_dispatch.tune.jobs.shapes import dtype_named
from gemm_dispatch.tune.search import PLAUSIBLE
from gemm_dispatch.tune.workloads.routing import ZIPF_EXPONENTS

PROGRAM = "python -m benchmarks"


def _at_least(least: float, kind: type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= least:
            raise argparse.ArgumentTypeError(f"expected {least} or more, got {text}")
        return kind(text)

    return number


def _peers_folder(text: str) -> Path:
    if not (Path(text) / "WHEEL").exists():
        raise argparse.ArgumentTypeError(f"{text} has no peers; run `{PROGRAM} fetch {text}`")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    count, listed = _at_least(1, int), "of: %(choices)s"
    rows = argparse.ArgumentParser(add_help=False)
    add = rows.add_argument
    add("suites", nargs="+", choices=SUITES)
    add("--models", nargs="+", choices=MODELS, default=(), metavar="NAME", help=listed)
    add("--projections", nargs="+", choices=("w13", "w2"), default=())
    add("--tokens", nargs="+", type=count, default=(), metavar="N")
    add("--routing", choices=ZIPF_EXPONENTS, default="")
    add("--dtype", type=dtype_named, choices=("bfloat16", "float16"), help="or bf16, fp16")
    add("--formats", nargs="+", choices=schemes(), default=(), metavar="NAME", help=listed)
    add("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    add("--skip", nargs="+", default=(), metavar="PATTERN", help="e.g. 'candidate/hgemm/*'")
    add("--peers", type=_peers_folder, metavar="FOLDER", help="the folder that `fetch` filled")

    parser = argparse.ArgumentParser(PROGRAM, description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("run", parents=[rows], help="time suites and write CSV").add_argument
    add(
        "--candidates",
        nargs="?",
        type=_at_least(1, float),
        const=PLAUSIBLE,
        metavar="FACTOR",
        help="also time each kernel estimated within FACTOR (%(const)s; inf for all) of the best",
    )
    add("--rounds", type=count, default=7)
    add(
        "--peak",
        nargs=2,
        type=_at_least(0.001, float),
        metavar=("TB/S", "TFLOP/S"),
        help=f"for the floor, on a card other than {' or '.join(PEAKS)}",
    )
    add("--csv", type=Path, metavar="FILE", help="default: a new file in build/benchmarks/")
    add("--resume", action="store_true", help="add the rows that the CSV lacks")

    add = commands.add_parser("warm", parents=[rows], help="compile peers' kernels").add_argument
    add("--jobs", type=count, default=min(os.cpu_count() or 1, 16))

    add = commands.add_parser("fetch", help="unpack the GEMMs' peers").add_argument
    add("folder", type=Path)
    add("--wheel", type=Path, help=f"of {REQUIREMENT}, not to download")

    add = commands.add_parser("report", help="print CSV files as Markdown").add_argument
    add("csv", nargs="+", type=Path)
    add("--plot", type=Path, metavar="FILE", help="also draw the first GEMM grid, as .png or .svg")
    add("--layer-plot", type=Path, metavar="FILE", help="the same for the layer grid")
    add("--format-plot", type=Path, metavar="FILE", help="the same for the quantised layers")
    return parser


def _heats(args: argparse.Namespace) -> list[Heat]:
    dtype = args.dtype or ""
    subset = Subset(args.models, args.projections, args.tokens, args.routing, dtype, args.formats)
    heats = list(dict.fromkeys(heat for suite in args.suites for heat in SUITES[suite](subset)))
    if not heats:
        raise ValueError("the options leave no row to run")
    if unread := subset.unread_by([case for heat in heats for case in heat]):
        raise ValueError(f"--{unread} does not apply to {' or '.join(args.suites)}")
    return heats


def _command(argv: Sequence[str]) -> str:
    """As it is published: without this machine's folders."""
    parted = (word.split("=", 1) if word.startswith("--") else [word] for word in argv)
    words = [word for word in itertools.chain(*parted) if word != "--resume"]
    pairs = itertools.pairwise(["", *words])
    shown = (Path(word).name if flag in ("--csv", "--peers") else word for flag, word in pairs)
    return f"{PROGRAM} {shlex.join(shown)}"


def _run(args: argparse.Namespace, argv: Sequence[str]) -> int:
    path = args.csv or Path(time.strftime("build/benchmarks/%Y%m%d-%H%M%S.csv"))
    if args.resume and not args.csv:
        raise ValueError("--resume needs --csv")
    if path.exists() and not args.resume:
        raise ValueError(f"{path} exists; name another file, or add to it with --resume")
    device = Device.current()
    lineup = Lineup(args.contestants, args.candidates, args.skip, args.peers)
    peak = Peak(*args.peak) if args.peak else PEAKS.get(device.name)
    if peak is None:
        print(f"There is no floor for {device.name} without --peak.")
    track = Track(device.handle, lineup, args.rounds, peak)
    try:
        found = run(_heats(args), track, path, _command(argv))
    except Fault as fault:
        print(f"{fault}\nGoing on without it, in a new process.", flush=True)
        again = [*argv, *([] if args.csv else ["--csv", str(path)]), "--resume"]
        os.execv(sys.executable, [sys.executable, "-m", "benchmarks", *again])
    print(f"\n{markdown(found, every_row=False)}\n\nEvery time is in {path}")
    return int(any(record.contestant == OURS and record.error for record in found))


def _warm(args: argparse.Namespace) -> int:
    lineup = Lineup(args.contestants, skip=args.skip, peers=args.peers)
    cases, start = [case for heat in _heats(args) for case in heat], time.perf_counter()
    if args.peers is None and not all(case.is_layer for case in cases):
        raise ValueError("warm needs --peers for GEMMs")
    failures: collections.Counter[str] = collections.Counter()
    for failure in warm(cases, lineup, Device.current().handle, args.jobs):
        if failure not in failures:
            print(failure, flush=True)
        failures[failure] += 1
    print(f"{len(cases)} rows in {time.perf_counter() - start:.0f} s, {failures.total()} failures")
    return int(bool(failures))


def _report(args: argparse.Namespace) -> int:
    # Where files share a case, the last wins whole: its contestants ran side by side.
    latest: dict[tuple[str, Case], list[Record]] = {}
    for path in args.csv:
        by_case = collections.defaultdict(list)
        for record in records.read(path):
            by_case[record.card, record.case].append(record)
        latest |= by_case
    found = [record for row in latest.values() for record in row]
    print(markdown(found))
    plots = {"grid": args.plot, "layer": args.layer_plot, "quantized-layer": args.format_plot}
    for suite, path in plots.items():
        if path:
            from benchmarks.plot import draw  # nothing else needs matplotlib

            if not (grids := sections(record for record in found if record.case.suite == suite)):
                raise ValueError(f"{path} is to show the {suite} suite, and no file has it")
            draw(*next(iter(grids.items())), path)
    return 0


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.command == "run":
            return _run(args, argv)
        if args.command == "fetch":
            fetch(args.folder, args.wheel)
            print(f"The peers are unpacked; pass `--peers {args.folder}`.")
            return 0
        return _warm(args) if args.command == "warm" else _report(args)
    except (OSError, ValueError) as error:
        return complain(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
