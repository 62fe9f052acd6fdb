"""Asks the backends which kernels they have for a problem."""

from __future__ import annotations

from collections.abc import Iterable

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.contract import Backend, Candidate
from gemm_dispatch.layer_problem import AnyProblem

INVARIANT_BACKENDS = ("hopper", "mma", "cutlass", "gemv", "hgemm", "torch")
"""Those that can sum K in one order whatever the rows are, the best over all batch sizes first."""
LAST_RESORT = "torch"
"""It reads counts on the host, so however fast it is, it only serves what nothing else can."""


def refusals(backend: Backend, problem: AnyProblem) -> list[str]:
    if missing := backend.missing(problem.device):
        return [missing]
    if problem.batch_invariant and backend.name not in INVARIANT_BACKENDS:
        return ["has no batch-invariant kernel"]
    families = backend.families_for(problem)
    return families[-1].refusals(problem) if families else [f"has no kernel for {problem.op}"]


def candidates_of(backends: Iterable[Backend], problem: AnyProblem) -> list[Candidate]:
    """The plausible kernels of `backends` for `problem`, the quickest first."""
    found = [
        Candidate(backend, family, name, estimate_us)
        for backend in backends
        if not refusals(backend, problem)
        for family in backend.families_for(problem)
        if not family.refusals(problem)
        for name, estimate_us in family.estimates(problem).items()
    ]
    return sorted(found, key=lambda candidate: candidate.estimate_us)


def compiled_backends() -> list[Backend]:
    return [b for b in BACKENDS.values() if b.name != LAST_RESORT and not b.is_opt_in]


def gives_way(backend: Backend, problem: AnyProblem) -> bool:
    return backend.yields_to is not None and not refusals(BACKENDS[backend.yields_to], problem)


def automatic_candidates(problem: AnyProblem) -> list[Candidate]:
    """What an unforced call chooses from. The first is the heuristic's choice."""
    needed = [backend for backend in compiled_backends() if not gives_way(backend, problem)]
    return candidates_of(needed, problem) or candidates_of([BACKENDS[LAST_RESORT]], problem)


def opt_in_candidates(problem: AnyProblem) -> list[Candidate]:
    """What the tuner tries besides, and only a table can choose."""
    return candidates_of([backend for backend in BACKENDS.values() if backend.is_opt_in], problem)


def candidate_named(kernel: str, solves: type) -> Candidate | None:
    """The kernel that a table names for a type of problem. It may not take any given one."""
    backend_name, _, name = kernel.partition("/")
    if backend := BACKENDS.get(backend_name):
        for family in backend.families:
            if family.solves is solves and family.has(name):
                return Candidate(backend, family, name)
    return None
