"""Fills the peers' compiler caches from many processes at once; one alone takes minutes."""

from __future__ import annotations

import collections
import gc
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
from gemm_dispatch.tune.workloads import workload_for
from gemm_dispatch.tune.workloads.base import Workload

_BYTES_PER_PROCESS = 1 << 30
"""For its CUDA context."""
_KEPT_WORKSPACE = 2 << 30
"""vLLM never gives back the largest that a process has needed."""


def warm(cases: Sequence[Case], lineup: Lineup, device: torch.device, jobs: int) -> Iterator[str]:
    """Runs each peer on each row, and yields what went wrong."""
    tasks = collections.defaultdict(list)
    for case in cases:
        for name in lineup.of(case):
            if name in PEERS:  # a layer is slow to build, so one process takes all its sizes
                tasks[case.key if case.is_layer else case, name].append(case)
    waiting = [(rows, name) for (_, name), rows in tasks.items()]
    # Neighbours mostly need the same kernels, and would each compile them.
    random.Random(0).shuffle(waiting)
    budget = math.inf
    if device.type == "cuda":
        budget = 0.9 * torch.cuda.mem_get_info()[0] - jobs * _BYTES_PER_PROCESS
    running: dict[Future[list[str]], float] = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        while waiting or running:
            for rows, name in list(waiting):
                needed = max(map(_bytes_needed, rows))
                fits = sum(running.values()) + needed <= budget
                if not running or (fits and len(running) < jobs):
                    waiting.remove((rows, name))
                    running[pool.submit(_warm, rows, name, lineup, device)] = needed
            for finished in wait(running, return_when=FIRST_COMPLETED).done:
                del running[finished]
                yield from finished.result()


def _bytes_needed(case: Case) -> float:
    if case.is_layer:  # our weights, the peer's as loaded and as repacked, and both products
        weights = case.groups * workload_for(case.key, torch.device("cpu")).group_bytes
        products = 2 * case.rows * (3 * case.n + 2 * case.k)
        return (3 if case.format else 2) * weights + products + _KEPT_WORKSPACE
    # The weights, a pool of copies when they are small, and the rows both plain and padded.
    rows = 2 * case.rows + 128 * min(case.groups, case.rows)
    return 2 * (case.groups * case.n * case.k + rows * (case.n + case.k)) + (4 << 30)


def _warm(rows: Sequence[Case], name: str, lineup: Lineup, device: torch.device) -> list[str]:
    failures: list[str] = []
    key = rows[0].key
    workload = workload_for(key, device, caches=0) if rows[0].is_layer else workload_of(key, device)
    for case in rows:
        try:
            failures += _run_entries(case, name, lineup, workload)
        except Exception as error:
            failures.append(f"{name}: {reason(error)}")
        if not is_usable(device):
            raise ValueError(
                f"{failures[-1]}\nThat was a GPU fault, on {case}: --skip the variant."
            )
    del workload
    gc.collect()
    torch.cuda.empty_cache()
    return failures


def _run_entries(case: Case, name: str, lineup: Lineup, workload: Workload) -> Iterator[str]:
    # A layer's kernels cannot depend on its routing, which is on the card.
    calls = calls_of(case, workload)[: 1 if case.is_layer else None]
    for entry in lineup.of(case)[name](case, calls[0]):
        if not lineup.skips(f"{name}/{entry.variant}"):
            try:
                for call in calls:
                    entry.bind(call).run()
                torch.cuda.synchronize()
            except Exception as error:
                yield f"{name}/{entry.variant}: {reason(error)}"
