"""Times every suitable kernel on a model's layers or a list of shapes, and saves the winners."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from gemm_dispatch import __version__
from gemm_dispatch.dispatch.misses import misses_path
from gemm_dispatch.dispatch.table_file import TableError
from gemm_dispatch.dispatch.table_key import bucket, schemes
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.commands import FAILED, INTERRUPTED, complain, parse_count
from gemm_dispatch.tune.jobs import Job, in_order
from gemm_dispatch.tune.jobs.misses import missed_jobs
from gemm_dispatch.tune.jobs.model_config import find_models
from gemm_dispatch.tune.jobs.models import default_models, default_tokens, model_jobs
from gemm_dispatch.tune.jobs.presets import PRESETS
from gemm_dispatch.tune.jobs.shape_file import read_shapes
from gemm_dispatch.tune.jobs.shapes import (
    DTYPES,
    FLOATS,
    OPS,
    dtype_named,
    shape_jobs,
)
from gemm_dispatch.tune.report import print_entries, print_tables
from gemm_dispatch.tune.session import Session
from gemm_dispatch.tune.store import Store
from gemm_dispatch.tune.team import Team

_DEFAULT_SET_SECONDS = 120
_DEFAULT_DTYPE = "bfloat16"
_PLAIN = "none"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    team = Team()
    if args.show:
        errors = print_tables(team.device) if team.leads else []
        return max((complain(error) for error in errors), default=0)
    try:
        jobs = in_order(team.pool(_jobs(args, team.device)))
    except (ValueError, OSError) as error:
        return complain(error)
    if not jobs:  # only a log of misses can give none
        return FAILED * (team.leads and misses_path(team.device).exists())
    # A forced run starts over each time, so under a limit it might never finish.
    is_limited = not (args.model or args.shapes or args.tokens or args.from_misses or args.force)
    seconds = _DEFAULT_SET_SECONDS if is_limited else math.inf
    try:
        return tune_and_report(jobs, team, args.force, seconds)
    except TableError as error:
        return complain(error)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m gemm_dispatch.tune", description=__doc__)
    task = parser.add_mutually_exclusive_group()
    task.add_argument(
        "--model",
        nargs="+",
        action="extend",
        help=f"a config.json or its folder, a Hub id, a preset ({', '.join(PRESETS)}), or all",
    )
    task.add_argument(
        "--shapes",
        type=Path,
        metavar="FILE",
        help="a CSV of m,k,n, with optional op, dtype, batch and experts columns",
    )
    task.add_argument(
        "--from-misses",
        action="store_true",
        help="tune the shapes recorded by runs with GEMM_DISPATCH_RECORD_MISSES=1",
    )
    task.add_argument("--show", action="store_true", help="print this device's tables")
    parser.add_argument("--tp", type=parse_count, help="ranks that split each expert (default: 1)")
    parser.add_argument(
        "--ep", type=parse_count, help="ranks that share the experts out (default: 1)"
    )
    parser.add_argument(
        "--dtype",
        type=dtype_named,
        choices=FLOATS,
        help=f"or {', '.join(DTYPES)} (default: {_DEFAULT_DTYPE})",
    )
    parser.add_argument(
        "--op",
        type=str.lower,
        choices=OPS,
        metavar="NAME",
        help="for the rows of --shapes that name none: %(choices)s",
    )
    parser.add_argument(
        "--format",
        nargs="+",
        action="extend",
        type=str.lower,
        choices=[*schemes(), _PLAIN],
        metavar="NAME",
        help="of the weights: %(choices)s (default: as the model's config says, else none)",
    )
    parser.add_argument(
        "--tokens",
        nargs="+",
        action="extend",
        type=lambda text: text.strip(",").split(","),
        help="batch sizes (default: powers of two to 8192 on a GPU, to 64 on a CPU)",
    )
    parser.add_argument("--force", action="store_true", help="tune finished entries again")
    parser.add_argument("--version", action="version", version=f"gemm_dispatch {__version__}")

    args = parser.parse_args(argv)
    describes_models = args.tp or args.ep or args.format or args.tokens
    if args.shapes and describes_models:
        parser.error("--tp, --ep, --format and --tokens do not apply to --shapes")
    if args.op and not args.shapes:
        parser.error("--op applies only to --shapes")
    if (args.show or args.from_misses) and (describes_models or args.dtype):
        parser.error(
            "--tp, --ep, --dtype, --format and --tokens do not apply to --show or --from-misses"
        )
    try:
        args.tokens = [parse_count(text) for texts in args.tokens or () for text in texts]
    except argparse.ArgumentTypeError as error:
        parser.error(f"argument --tokens: {error}")
    return args


def _jobs(args: argparse.Namespace, device: Device) -> list[Job]:
    if args.shapes:
        shapes = read_shapes(args.shapes, args.op or "")
        return [job for shape in shapes for job in shape_jobs(shape, args.dtype or _DEFAULT_DTYPE)]
    return missed_jobs(device) if args.from_misses else _model_jobs(args, device)


def _model_jobs(args: argparse.Namespace, device: Device) -> list[Job]:
    given = args.model or default_models(device)
    names = [name for word in given for name in (PRESETS if word == "all" else [word])]
    tokens, dtype = args.tokens or default_tokens(device), args.dtype or _DEFAULT_DTYPE
    formats = ["" if name == _PLAIN else name for name in args.format or ()]
    models = [model for name in names for model in find_models(name, formats)]
    ranks = args.tp or 1, args.ep or 1
    return [job for model in models for job in model_jobs(model, tokens, dtype, *ranks)]


def tune_and_report(jobs: Sequence[Job], team: Team, force: bool, seconds: float) -> int:
    store = Store(team.device)
    session = Session(team, store)
    # Ranks on other machines read other files, so an entry is done only if all have it.
    missing = set(team.pool(job for job in jobs if force or not session.is_done(job)))
    pending, done = [job for job in jobs if job in missing], set(jobs) - missing
    if team.leads:
        print(f"{team}: {len(pending)} entries to tune, {len(done)} already done", flush=True)
    status = 0
    try:
        session.run(pending, seconds)
    except KeyboardInterrupt:
        status = INTERRUPTED
    # The leader fails for all: if another did, `torchrun` would cut the leader's report short.
    if not team.leads:
        return status

    done.update(session.tuned)
    entries = ((job, store.get(job.key, job.rows)) for job in jobs if job in done)
    print_entries([(str(job.key), bucket(job.rows), entry) for job, entry in entries if entry])
    if done:
        print(f"Saved in {store.path}")
    if session.skipped:
        print(f"{len(session.skipped)} entries were skipped because they do not fit in memory.")
    if left := len(jobs) - len(done) - len(session.skipped):
        advice = "--force starts over each time" if force else "run this again to continue"
        print(f"{left} entries are left: {advice}.")
    if session.failures:
        print(*session.failures, sep="\n", file=sys.stderr)
        print("These kernels were left out of the entries. Please report them.", file=sys.stderr)
    return status or (FAILED if session.failures or not done else 0)
