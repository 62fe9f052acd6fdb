"""Resolves a problem to a kernel: forced backend, user table, shipped table, then heuristic.

Serving meets a new size on almost every step, and estimating every kernel takes far longer than a
call. So a table's kernel is only checked, and estimates are made once for a bucket of sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.contract import Backend, Candidate, Family
from gemm_dispatch.dispatch.candidates import (
    INVARIANT_BACKENDS,
    LAST_RESORT,
    automatic_candidates,
    candidate_named,
    candidates_of,
    compiled_backends,
    refusals,
)
from gemm_dispatch.dispatch.steering import backend_named
from gemm_dispatch.dispatch.table import Match, matches
from gemm_dispatch.dispatch.table_file import Timing
from gemm_dispatch.dispatch.table_key import bucket
from gemm_dispatch.formats import contiguous_rows
from gemm_dispatch.layer_problem import AnyProblem

_REMEMBERED = 4096
_MOST_BUCKETED_ROWS = 2**20  # far below any kernel's limit, which rounding up must not cross
_STAND_IN_ROWS = 64


class Refusal(ValueError):
    """A forced backend cannot take a well-formed call."""


class Choice(NamedTuple):
    candidate: Candidate
    match: Match | None
    """The table entry that named it; None when the heuristic did."""


def resolve(problem: AnyProblem, forced: str | None = None) -> Choice:
    if problem.batch_invariant:
        return Choice(_invariant_candidate(problem, forced), None)
    only = None if forced is None else _willing(forced, problem)
    for match in matches(problem):
        if stored := stored_candidate(match, problem, only):
            return Choice(stored[0], match)
    usual = _heuristic(_top_of_bucket(problem), only)
    if usual and usual.takes(problem):
        return Choice(usual, None)
    exact = usual and _best_of(usual.backend, usual.family, problem)
    chosen = exact or _heuristic(problem, only)
    assert chosen is not None
    return Choice(chosen, None)


def stored_candidate(
    match: Match, problem: AnyProblem, only: Backend | None
) -> tuple[Candidate, Timing] | None:
    """The first of an entry's kernels that can serve `problem`; none if its winner is stale."""
    for place, timing in enumerate(match.timings):
        if (candidate := candidate_named(timing.kernel, type(problem))) is None:
            continue
        if candidate.revision(problem) != timing.revision:
            if place == 0:  # the others lost to it, and would lose to a better one too
                return None
        elif _may_serve(candidate.backend, problem, only) and candidate.takes(problem):
            family = candidate.family
            if (
                match.exact
                or family.suits_nearby_sizes
                or candidate.name in _plausible(family, _top_of_bucket(problem))
            ):
                return candidate, timing
    return None


def forget_estimates() -> None:
    for remembered in (_heuristic, _plausible, _invariant_family, _best_of):
        remembered.cache_clear()


def _willing(name: str, problem: AnyProblem) -> Backend:
    backend = backend_named(name)
    if reasons := refusals(backend, problem):
        raise Refusal(f"backend {name!r} cannot take {problem}: {'; '.join(reasons)}")
    return backend


def _may_serve(backend: Backend, problem: AnyProblem, only: Backend | None) -> bool:
    if only:
        return backend is only
    if backend.name == LAST_RESORT:
        return all(refusals(other, problem) for other in compiled_backends())
    return not backend.missing(problem.device)


def _top_of_bucket(problem: AnyProblem) -> AnyProblem:
    """Not the first size that is met, so that a call's bits do not depend on earlier calls."""
    if not 0 < problem.rows < _MOST_BUCKETED_ROWS:
        return problem
    return problem.with_rows(bucket(problem.rows)) or problem


@functools.lru_cache(_REMEMBERED)
def _heuristic(problem: AnyProblem, only: Backend | None) -> Candidate | None:
    return next(
        iter(candidates_of([only], problem) if only else automatic_candidates(problem)), None
    )


@functools.lru_cache(_REMEMBERED)
def _plausible(family: Family[Any], problem: AnyProblem) -> Collection[str]:
    return () if family.refusals(problem) else family.estimates(problem)


@functools.lru_cache(_REMEMBERED)
def _best_of(backend: Backend, family: Family[Any], problem: AnyProblem) -> Candidate | None:
    if family.refusals(problem):
        return None
    return Candidate(
        backend, family, *min(family.estimates(problem).items(), key=lambda each: each[1])
    )


def _invariant_candidate(problem: AnyProblem, forced: str | None) -> Candidate:
    """Each family sums K in an order of its own, so the weights choose it, and never the batch."""
    stand_in = problem.on_fresh_rows(_STAND_IN_ROWS, contiguous_rows)
    model = _invariant_family(stand_in, forced)
    if problem.is_empty:
        return model
    backend, family = model.backend, model.family
    usual = _best_of(backend, family, _top_of_bucket(problem))
    if chosen := usual if usual and usual.takes(problem) else _best_of(backend, family, problem):
        return chosen
    raise Refusal(
        f"under batch_invariant() these weights always run on {backend.name}'s {family.kind} "
        f"kernels, which cannot take {problem}: {'; '.join(family.refusals(problem))}. "
        "Pass a contiguous copy of the activations, and no `out`"
    )


@functools.lru_cache(_REMEMBERED)
def _invariant_family(stand_in: AnyProblem, forced: str | None) -> Candidate:
    """A kernel of the most fused family of the first backend that has any."""
    backends = (
        [BACKENDS[name] for name in INVARIANT_BACKENDS]
        if forced is None
        else [_willing(forced, stand_in)]
    )
    backend = next(backend for backend in backends if not refusals(backend, stand_in))
    offers = (_best_of(backend, family, stand_in) for family in backend.families_for(stand_in))
    return next(filter(None, offers))
