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

from benchmarks.lineup import PLAUSIBLE
from gemm_dispatch.dispatch.candidates import automatic_candidates
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.search import tune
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

    candidates = automatic_candidates(problem)
    kernels = {
        candidate.kernel: candidate.prepare(problem)
        for candidate in candidates
        if candidate.kernel in picks
        or candidate.estimate_us <= PLAUSIBLE * candidates[0].estimate_us
    }
    contestants = {
        name: [functools.partial(kernel, *call) for call in calls]
        for name, kernel in kernels.items()
    }
    eager = [name for name in kernels if name.startswith("torch/")]
    return measure(contestants, workload.device, eager=eager), picks


def _stop(kernel: str, fault: str) -> NoReturn:
    raise SystemExit(f"{kernel} failed the tuner's check: {fault}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, default=RECORD, help="from record_routing")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    options = parser.parse_args(argv)
    record, device = json.loads(options.record.read_text()), Device.current()
    hidden, intermediate = record["hidden"], record["intermediate"]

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
