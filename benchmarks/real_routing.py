"""Checks that kernels tuned on synthetic routing are the right ones for a real model's.

Each row is a projection and a batch size. `tuned` is the time, on recorded counts, of the kernel
that the tuner picks, over that of the fastest. `installed` is the same for the kernel that a call
gets now.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from gemm_dispatch.dispatch.candidates import automatic_candidates
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.jobs.shapes import FLOATS, dtype_named
from gemm_dispatch.tune.search import plausible_candidates, tune
from gemm_dispatch.tune.timer import measure
from gemm_dispatch.tune.workloads.gemm import GemmWorkload

RECORD = Path(__file__).with_suffix(".json")


def compare(
    workload: GemmWorkload, counts: Tensor, top_k: int
) -> tuple[dict[str, float], list[str]]:
    """Each plausible kernel's µs on `counts`, and the tuned and the installed kernel."""
    calls = workload.calls_with(counts)
    problem = calls[0].problem()
    entry = tune(workload, problem.rows, top_k, _stop)
    assert entry is not None  # a wrong kernel has stopped the run
    picks = [entry.timings[0].kernel, resolve(problem).candidate.kernel]

    plausible = plausible_candidates(problem)
    timed = [c for c in automatic_candidates(problem) if c in plausible or c.kernel in picks]
    kernels = {candidate.kernel: candidate.prepare(problem) for candidate in timed}
    contestants = {
        name: [functools.partial(kernel, *call) for call in calls]
        for name, kernel in kernels.items()
    }
    eager = [candidate.kernel for candidate in timed if not candidate.backend.is_capturable]
    return measure(contestants, workload.device, eager=eager), picks


def _stop(kernel: str, fault: str) -> NoReturn:
    raise SystemExit(f"{kernel} failed the tuner's check: {fault}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, default=RECORD, help="from record_routing")
    parser.add_argument("--dtype", type=dtype_named, choices=FLOATS, default="bfloat16")
    options = parser.parse_args(argv)
    try:
        record = json.loads(options.record.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.record}: {error}")
    hidden, intermediate, device = record["hidden"], record["intermediate"], Device.current()

    print(f"{record['model']}, {options.dtype}, on {device.name}\n")
    print("| GEMM | Tokens | Timed | Fastest | µs | Tuner's pick | Tuned | Installed |")
    print("| --- | --: | --: | --- | --: | --- | --: | --: |")
    ratios = []
    for name, n, k in (("w13", 2 * intermediate, hidden), ("w2", hidden, intermediate)):
        key = Key("group_gemm", options.dtype, record["experts"], n, k)
        workload = GemmWorkload(key, device.handle)
        for tokens, counts in record["counts"].items():
            us, picks = compare(workload, torch.tensor(counts, dtype=torch.int32), record["top_k"])
            best = min(us, key=us.__getitem__)
            tuned, installed = (us[pick] / us[best] for pick in picks)
            ratios.append((tuned, installed))
            print(
                f"| {name} | {tokens} | {len(us)} | {best} | {us[best]:.1f} | {picks[0]} "
                f"| {tuned:.3f} | {installed:.3f} |",
                flush=True,
            )
    print()
    for name, column in zip(("tuned", "installed"), zip(*ratios, strict=True), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"{name} over fastest: geometric mean {mean:.3f}, worst {max(column):.3f}")


if __name__ == "__main__":
    main()
