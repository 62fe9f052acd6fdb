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
from gemm_dispatch.dispatch.table_file import Entry, TableError
from gemm_dispatch.dispatch.table_key import unquantized
from gemm_dispatch.tune.host_memory import host_memory_limit, is_out_of_memory, require_host_memory
from gemm_dispatch.tune.jobs import Job
from gemm_dispatch.tune.search import tune
from gemm_dispatch.tune.store import Store
from gemm_dispatch.tune.team import Team
from gemm_dispatch.tune.workloads import AnyWorkload, workload_for


class Session:
    def __init__(self, team: Team, store: Store) -> None:
        self._team, self._device, self._store = team, team.device, store
        self._workload: AnyWorkload | None = None
        self.tuned: list[Job] = []
        self.skipped: list[Job] = []
        self.failures: list[str] = []

    def is_done(self, job: Job) -> bool:
        """Whether the user's table has an entry for `job`, timed on the kernels installed now."""
        entry = self._store.get(job.key, job.rows)
        return entry is not None and self._is_current(entry)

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

    def _is_current(self, entry: Entry) -> bool:
        usable = {name: b for name, b in BACKENDS.items() if b.missing(self._device) is None}
        if sum(not backend.is_opt_in for backend in usable.values()) > 1:
            del usable["torch"]  # it was tuned before the kernels were built
        stored = {(timing.kernel.partition("/")[0], timing.revision) for timing in entry.timings}
        return stored <= {(name, backend.revision) for name, backend in usable.items()}

    def _attempt(self, job: Job) -> None:
        if self._workload is not None and self._workload.key != job.key:
            self._workload = None
            torch.cuda.empty_cache()
        # Torch is timed on plain weights.
        new_weights = () if self._workload else {job.key, unquantized(job.key)}  # type: ignore[type-var]
        try:
            require_host_memory(job.key, job.rows, self._device.handle, new_weights)
            with host_memory_limit(self._device.handle):
                self._workload = self._workload or workload_for(job.key, self._device.handle)
                on_failure = functools.partial(self._fail, job)
                entry = tune(self._workload, job.rows, job.top_k, on_failure)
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
