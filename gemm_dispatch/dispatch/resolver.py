"""Resolves a problem to a kernel: forced backend, user table, shipped table, then heuristic."""

from __future__ import annotations

from typing import NamedTuple

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.contract import Backend, Candidate
from gemm_dispatch.dispatch.buckets import Bucket, bucket_of, up_to
from gemm_dispatch.dispatch.candidates import INVARIANT_BACKENDS, refusals
from gemm_dispatch.dispatch.steering import backend_named
from gemm_dispatch.dispatch.table import Match, nearest_first
from gemm_dispatch.dispatch.table_file import Timing
from gemm_dispatch.formats import contiguous_rows
from gemm_dispatch.layer_problem import AnyProblem

_STAND_IN_ROWS = 64


class Refusal(ValueError):
    """A forced backend cannot take a well-formed call."""


class Choice(NamedTuple):
    candidate: Candidate
    match: Match | None
    """The table entry that named it; None when the heuristic did."""


def resolve(problem: AnyProblem, forced: str | None = None) -> Choice:
    bucket = bucket_of(problem)
    if problem.batch_invariant:
        return Choice(_invariant_candidate(problem, bucket, forced), None)
    only = None if forced is None else _willing(forced, problem)
    for match in nearest_first(bucket.entries, problem.rows):
        if stored := stored_candidate(match, problem, bucket, only):
            return Choice(stored[0], match)
    usual = bucket.heuristic(only)
    chosen = (usual and _or_its_like(usual, problem, bucket)) or up_to(problem).heuristic(only)
    assert chosen is not None
    return Choice(chosen, None)


def stored_candidate(
    match: Match, problem: AnyProblem, bucket: Bucket, only: Backend | None
) -> tuple[Candidate, Timing] | None:
    """The first of an entry's kernels that can serve `problem`."""
    for candidate, timing in bucket.usable(match, only):
        if candidate.family.offers(problem, candidate.name):
            return candidate, timing
    return None


def _willing(name: str, problem: AnyProblem, stand_in: AnyProblem | None = None) -> Backend:
    backend = backend_named(name)
    if reasons := refusals(backend, stand_in or problem):
        raise Refusal(f"backend {name!r} cannot take {problem}: {'; '.join(reasons)}")
    return backend


def _or_its_like(usual: Candidate, problem: AnyProblem, bucket: Bucket) -> Candidate | None:
    """The bucket's kernel or, as cuBLASLt lists other kernels for each size, its family's best."""
    if bucket.accepts(usual.family) and usual.family.offers(problem, usual.name):
        return usual
    return up_to(problem).best_of(usual.backend, usual.family)


def _invariant_candidate(problem: AnyProblem, bucket: Bucket, forced: str | None) -> Candidate:
    """Each family sums K in an order of its own, so the weights choose it, and never the batch."""
    stand_in = problem.on_fresh_rows(_STAND_IN_ROWS, contiguous_rows)
    only = None if forced is None else _willing(forced, problem, stand_in)
    model = _most_fused(up_to(stand_in), only)
    if problem.is_empty:
        return model
    backend, family = model.backend, model.family
    if chosen := _or_its_like(bucket.best_of(backend, family) or model, problem, bucket):
        return chosen
    raise Refusal(
        f"under batch_invariant() these weights always run on {backend.name}'s {family.kind} "
        f"kernels, which cannot take {problem}: {'; '.join(family.refusals(problem))}. "
        "Pass a contiguous copy of the activations, and no `out`"
    )


def _most_fused(stand_in: Bucket, only: Backend | None) -> Candidate:
    """A kernel of the most fused family of the first backend that has any."""
    backends = [only] if only else [BACKENDS[name] for name in INVARIANT_BACKENDS]
    offers = (
        stand_in.best_of(backend, family)
        for backend in backends
        if not backend.missing(stand_in.top.device)
        for family in backend.families_for(stand_in.top)
    )
    return next(filter(None, offers))
