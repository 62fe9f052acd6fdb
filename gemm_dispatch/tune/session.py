"""Works through a list of jobs, and keeps what is finished whatever happens next."""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Sequence

import torch
from tqdm import tqdm

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.candidates import LAST_RESORT, candidate_named
from gemm_dispatch.dispatch.table_file import TableError
from gemm_dispatch.tune.host_memory import host_memory_limit, is_out_of_memory, require_host_memory
from gemm_dispatch.tune.jobs import Job
from gemm_dispatch.tune.search import tune
from gemm_dispatch.tune.store import Store
from gemm_dispatch.tune.team import Team
from gemm_dispatch.tune.workloads import workload_for
from gemm_dispatch.tune.workloads.base import Workload


class Session:
    def __init__(self, team: Team, store: Store) -> None:
        self._team, self._device, self._store = team, team.device, store
        self._workload: Workload | None = None
        self.tuned: list[Job] = []
        self.skipped: list[Job] = []
        self.failures: list[str] = []

    def is_done(self, job: Job) -> bool:
        """Whether the user's table has an entry for `job`, timed on the kernels installed now."""
        if (entry := self._store.get(job.key, job.rows)) is None:
            return False
        usable = {name: b for name, b in BACKENDS.items() if b.missing(self._device) is None}
        has_kernels = sum(not backend.is_opt_in for backend in usable.values()) > 1
        if has_kernels and job.key.dtype != "float64":  # which none of them takes
            del usable[LAST_RESORT]  # it was tuned before the kernels were built
        if any(timing.kernel.partition("/")[0] not in usable for timing in entry.timings):
            return False
        workload, first = workload_for(job.key, self._device.handle), entry.timings[0]
        winner = candidate_named(first.kernel, workload.solves)
        return winner is not None and winner.family.revision(workload.formats) == first.revision

    def run(self, jobs: Sequence[Job], seconds: float = math.inf) -> None:
        """Tunes this rank's share, then takes in the others'. Starts no job after `seconds`."""
        self._work_through(self._team.share(jobs), seconds)
        own = {job: self._store.get(job.key, job.rows) for job in self.tuned}
        entries = dict(self._team.pool(own.items()))
        for job, entry in entries.items():
            if entry is not None and job not in own:  # the ranks may share no file system
                self._store.add(job.key, job.rows, entry)
        self._store.save()
        self.tuned = list(entries)
        self.skipped, self.failures = self._team.pool(self.skipped), self._team.pool(self.failures)

    def _work_through(self, jobs: Sequence[Job], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        interval = 0.1 if sys.stderr.isatty() else 10  # a log keeps every redraw
        hidden, can_save = not (jobs and self._team.leads), True
        try:
            with tqdm(jobs, "tuning", unit="entry", mininterval=interval, disable=hidden) as bar:
                for job in bar:
                    if time.monotonic() > deadline:
                        break
                    bar.set_postfix_str(f"{job.key}, {job.rows} rows", refresh=False)
                    self._attempt(job)
        except TableError:
            can_save = False  # a second try would wait for the lock all over again
            raise
        finally:
            self._workload = None
            if can_save:
                self._store.save()

    def _attempt(self, job: Job) -> None:
        if self._workload is not None and self._workload.key != job.key:
            self._workload = None
            torch.cuda.empty_cache()
        workload = self._workload or workload_for(job.key, self._device.handle)
        # Torch is timed on plain weights.
        new_weights = () if self._workload else {workload, workload.unquantized()}
        try:
            require_host_memory(workload.bytes_needed(job.rows, new_weights), self._device.handle)
            self._workload = workload
            with host_memory_limit(self._device.handle):
                entry = tune(workload, job.rows, job.top_k, functools.partial(self._fail, job))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.skipped.append(job)
            tqdm.write(f"skipped {job.key}, {job.rows} rows: it does not fit in memory", sys.stderr)
            return
        if entry is not None:
            self._store.add(job.key, job.rows, entry)
            self.tuned.append(job)

    def _fail(self, job: Job, kernel: str, what: str) -> None:
        self.failures.append(f"FAILED CHECK: {kernel} on {job.key}, {job.rows} rows: {what}")
        tqdm.write(self.failures[-1], sys.stderr)
