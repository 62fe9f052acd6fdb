"""What is worked out once for a bucket of sizes.

Serving meets a new size on almost every step, and asking the tables, limits and cost models takes
far longer than a call. They are asked about the bucket's largest size, not the first that is met,
so that a call's bits do not depend on earlier calls. A layer's decode steps are few, and one more
token can change the best kernel, so each is asked about as it is.
"""

from __future__ import annotations

import functools
from typing import Any

from gemm_dispatch.backends.contract import Backend, Candidate, Family
from gemm_dispatch.backends.layer.direct import MAX_PAIRS
from gemm_dispatch.dispatch.candidates import (
    LAST_RESORT,
    automatic_candidates,
    candidate_named,
    candidates_of,
    compiled_backends,
    gives_way,
    refusals,
)
from gemm_dispatch.dispatch.table import Match, entries_for
from gemm_dispatch.dispatch.table_file import Timing
from gemm_dispatch.dispatch.table_key import bucket
from gemm_dispatch.layer_problem import AnyProblem, LayerProblem

_MOST_BUCKETED_ROWS = 2**20  # far below any kernel's limit, which rounding up must not cross


class Bucket:
    def __init__(self, top: AnyProblem) -> None:
        self.top = top
        self.accepts = functools.cache(self._accepts)
        self.estimates = functools.cache(self._estimates)
        self.usable = functools.cache(self._usable)
        self.heuristic = functools.cache(self._heuristic)

    @functools.cached_property
    def entries(self) -> list[Match]:
        return entries_for(self.top)

    def best_of(self, backend: Backend, family: Family[Any]) -> Candidate | None:
        if not (estimates := self.estimates(family)):
            return None
        return Candidate(backend, family, *min(estimates.items(), key=lambda each: each[1]))

    def _accepts(self, family: Family[Any]) -> bool:
        return not family.refusals(self.top)

    def _estimates(self, family: Family[Any]) -> dict[str, float]:
        return family.estimates(self.top) if self.accepts(family) else {}

    def _usable(self, match: Match, only: Backend | None) -> list[tuple[Candidate, Timing]]:
        """An entry's kernels, in its order; none if it is stale, or was timed without the best."""
        found = []
        for place, timing in enumerate(match.timings):
            if (candidate := candidate_named(timing.kernel, type(self.top))) is None:
                continue
            # Layers that differ in which operand is misaligned share a key.
            if not only and gives_way(candidate.backend, self.top):
                return []
            family = candidate.family
            if candidate.revision(self.top) != timing.revision:
                if place == 0:  # the others lost to it, and would lose to a better one too
                    return []
            elif self._may_serve(candidate.backend, only) and self.accepts(family):
                is_near_enough = match.exact or family.suits_nearby_sizes
                if is_near_enough or candidate.name in self.estimates(family):
                    found.append((candidate, timing))
        return found

    def _may_serve(self, backend: Backend, only: Backend | None) -> bool:
        if only:
            return backend is only
        if backend.name == LAST_RESORT:
            return all(refusals(other, self.top) for other in compiled_backends())
        return not backend.missing(self.top.device)

    def _heuristic(self, only: Backend | None) -> Candidate | None:
        ranked = candidates_of([only], self.top) if only else automatic_candidates(self.top)
        return next(iter(ranked), None)


up_to = functools.lru_cache(4096)(Bucket)


def bucket_of(problem: AnyProblem) -> Bucket:
    is_decode_step = isinstance(problem, LayerProblem) and problem.rows <= MAX_PAIRS
    if is_decode_step or not 0 < problem.rows < _MOST_BUCKETED_ROWS:
        return up_to(problem)
    return up_to(problem.with_rows(bucket(problem.rows)) or problem)
