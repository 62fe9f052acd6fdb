"""Resolves a problem to a kernel: forced backend, user table, shipped table, then heuristic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gemm_dispatch.backends import BACKENDS, Backend, composed
from gemm_dispatch.dispatch import invariance
from gemm_dispatch.dispatch.steering import backend_named
from gemm_dispatch.dispatch.table import Match, matches
from gemm_dispatch.dispatch.table_file import Timing
from gemm_dispatch.layer_problem import AnyProblem, LayerProblem
from gemm_dispatch.prenorm_problem import PrenormProblem


class Refusal(ValueError):
    """A forced backend cannot take a well-formed call."""


@dataclass(frozen=True)
class Candidate:
    backend: Backend
    name: str
    estimate_us: float

    @property
    def kernel(self) -> str:
        """The name that tables and `explain` use."""
        return f"{self.backend.name}/{self.name}"

    def prepare(self, problem: AnyProblem) -> Callable[..., None]:
        """A `Kernel`, a `LayerKernel` or a `PrenormKernel`."""
        if problem.is_empty:
            return lambda *tensors: None
        if isinstance(problem, LayerProblem):
            return self.backend.prepare_layer(problem, self.name)
        if isinstance(problem, PrenormProblem):
            return self.backend.prepare_prenorm(problem, self.name)
        return self.backend.prepare(problem, self.name)


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    match: Match | None
    """The table entry that named it; None when the heuristic did."""


def refusals(backend: Backend, problem: AnyProblem) -> list[str]:
    if missing := backend.missing(problem.device):
        return [missing]
    if problem.batch_invariant and backend.name not in invariance.PREFERENCE:
        return ["has no batch-invariant kernel"]
    if isinstance(problem, LayerProblem):
        return backend.layer_refusals(problem)
    if isinstance(problem, PrenormProblem):
        return backend.prenorm_refusals(problem)
    return backend.refusals(problem)


def _estimates(backend: Backend, problem: AnyProblem, every_pair: bool) -> dict[str, float]:
    if isinstance(problem, PrenormProblem):
        return backend.prenorm_candidates(problem)
    if not isinstance(problem, LayerProblem):
        return backend.candidates(problem)
    if problem.multiplies:
        return backend.layer_candidates(problem, every_pair)
    return composed.candidates(backend, problem, every_pair)


def candidates_of(
    backends: Iterable[Backend], problem: AnyProblem, *, every_pair: bool = False
) -> list[Candidate]:
    """The kernels of `backends` that take `problem`, the lowest estimate first."""
    found = [
        Candidate(backend, name, estimate)
        for backend in backends
        if not refusals(backend, problem)
        for name, estimate in _estimates(backend, problem, every_pair).items()
    ]
    return sorted(found, key=lambda candidate: candidate.estimate_us)


def automatic_candidates(problem: AnyProblem) -> list[Candidate]:
    """What an unforced call chooses from. The first is the heuristic's choice."""
    # `torch` reads counts on the host, so however fast it is, it only serves what nothing else can.
    compiled = [b for b in BACKENDS.values() if b.name != "torch" and not b.is_opt_in]
    return candidates_of(compiled, problem) or candidates_of([BACKENDS["torch"]], problem)


def opt_in_candidates(problem: AnyProblem) -> list[Candidate]:
    """What the tuner tries besides, and only a table can choose."""
    return candidates_of([backend for backend in BACKENDS.values() if backend.is_opt_in], problem)


def resolve(problem: AnyProblem, forced: str | None = None) -> Choice:
    if problem.batch_invariant:
        return Choice(_invariant_candidate(problem, forced), None)
    found = matches(problem)
    if forced is None:
        allowed = automatic_candidates(problem)
        # Asking an opt-in backend imports its package, so only those that a table names are asked.
        named = {timing.kernel.partition("/")[0] for match in found for timing in match.timings}
        opted = [b for b in BACKENDS.values() if b.is_opt_in and b.name in named]
        allowed += candidates_of(opted, problem)
    else:
        allowed = _forced_candidates(problem, forced)

    for match in found:
        if stored := stored_candidate(match, allowed, problem):
            return Choice(stored[0], match)
    return Choice(allowed[0], None)


def stored_candidate(
    match: Match, allowed: Sequence[Candidate], problem: AnyProblem
) -> tuple[Candidate, Timing] | None:
    """The first of an entry's kernels that a backend of `allowed` has for `problem`."""
    offered = _by_kernel_and_revision(allowed)
    lacks_winner = any((t.kernel, t.revision) not in offered for t in match.timings[:1])
    # A pair that was timed at this size must not depend on what the cost model thinks of it.
    if lacks_winner and match.exact and isinstance(problem, LayerProblem):
        backends = {candidate.backend for candidate in allowed}
        offered = _by_kernel_and_revision(candidates_of(backends, problem, every_pair=True))
    for timing in match.timings:
        if candidate := offered.get((timing.kernel, timing.revision)):
            return candidate, timing
    return None


def _by_kernel_and_revision(candidates: Iterable[Candidate]) -> dict[tuple[str, int], Candidate]:
    return {(candidate.kernel, candidate.backend.revision): candidate for candidate in candidates}


def _forced_candidates(problem: AnyProblem, name: str) -> list[Candidate]:
    backend = backend_named(name)
    if reasons := refusals(backend, problem):
        raise Refusal(f"backend {name!r} cannot take {problem}: {'; '.join(reasons)}")
    return candidates_of([backend], problem)


def _invariant_candidate(problem: AnyProblem, forced: str | None) -> Candidate:
    usual = invariance.stand_in(problem)
    if forced is None:
        offers = (candidates_of([BACKENDS[name]], usual) for name in invariance.PREFERENCE)
        model = next(filter(None, offers))[0]
    else:
        model = _forced_candidates(usual, forced)[0]
    if problem.is_empty:
        return model
    family = invariance.family(model.kernel, problem)
    for candidate in candidates_of([model.backend], problem):
        if invariance.family(candidate.kernel, problem) == family:
            return candidate
    reasons = refusals(model.backend, problem) or ["its input is not contiguous and aligned"]
    raise Refusal(
        f"under batch_invariant() these weights always run on {family}, which cannot take "
        f"{problem}: {'; '.join(reasons)}. Pass a contiguous copy of the activations, and no `out`"
    )
