"""Fills the peers' compiler caches from many processes at once; one alone takes minutes."""

from __future__ import annotations

import math
import multiprocessing
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait

import torch

from benchmarks.cases import Case
from benchmarks.entry import reason
from benchmarks.lineup import Lineup, calls_of, workload_of
from benchmarks.race import is_usable
from benchmarks.records import PEERS

_BYTES_PER_PROCESS = 1 << 30
"""For its CUDA context."""


def warm(cases: Sequence[Case], lineup: Lineup, device: torch.device, jobs: int) -> Iterator[str]:
    """Runs each peer's every call once, and yields what went wrong."""
    waiting = [(case, name) for case in cases for name in lineup.of(case) if name in PEERS]
    # Neighbours mostly need the same kernels, and would each compile them.
    random.Random(0).shuffle(waiting)
    budget = math.inf
    if device.type == "cuda":
        budget = 0.9 * torch.cuda.mem_get_info()[0] - jobs * _BYTES_PER_PROCESS
    running: dict[Future[list[str]], int] = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        while waiting or running:
            for case, name in list(waiting):
                fits = sum(running.values()) + _bytes_needed(case) <= budget
                if not running or (fits and len(running) < jobs):
                    waiting.remove((case, name))
                    running[pool.submit(_warm, case, name, lineup, device)] = _bytes_needed(case)
            for finished in wait(running, return_when=FIRST_COMPLETED).done:
                del running[finished]
                yield from finished.result()


def _bytes_needed(case: Case) -> int:
    """The weights, a pool of copies when they are small, and the rows both plain and padded."""
    rows = 2 * case.rows + 128 * min(case.groups, case.rows)
    gemms = 3 if case.is_layer else 1  # gate, up and down
    elements = gemms * case.groups * case.n * case.k + rows * (gemms * case.n + case.k)
    return 2 * elements + (4 << 30)


def _warm(case: Case, name: str, lineup: Lineup, device: torch.device) -> list[str]:
    try:
        failures = list(_run_entries(case, name, lineup, device))
    except Exception as error:
        failures = [f"{name}: {reason(error)}"]
    if not is_usable(device):
        raise ValueError(f"{failures[0]}\nThat was a GPU fault, on {case}: --skip the variant.")
    torch.cuda.empty_cache()
    return failures


def _run_entries(case: Case, name: str, lineup: Lineup, device: torch.device) -> Iterator[str]:
    calls = calls_of(case, workload_of(case.key, device))
    for entry in lineup.of(case)[name](case, calls[0]):
        if not lineup.skips(f"{name}/{entry.variant}"):
            try:
                for call in calls:
                    entry.bind(call).run()
                torch.cuda.synchronize()
            except Exception as error:
                yield f"{name}/{entry.variant}: {reason(error)}"
