"""A printable account of one choice."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.contract import Backend
from gemm_dispatch.dispatch.buckets import bucket_of
from gemm_dispatch.dispatch.candidates import candidates_of, gives_way, refusals
from gemm_dispatch.dispatch.resolver import Choice, resolve, stored_candidate
from gemm_dispatch.layer_problem import AnyProblem

_SLOWER_PATHS = {
    "hgemm": "the slower path, which dequantises each tile as it loads it",
    "torch": "the slower path, which dequantises as it goes, at most an expert at a time",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    problem: str
    kernel: str
    """`backend/candidate`"""
    source: str
    """`forced`, `user table`, `shipped table` or `heuristic`"""
    detail: str
    backends: dict[str, str]
    """Each backend's best kernel and time, or its reasons for refusing."""
    note: str = ""

    @property
    def backend(self) -> str:
        return self.kernel.partition("/")[0]

    def __repr__(self) -> str:
        lines = [self.problem, f"kernel: {self.kernel}", f"why:    {self.source} ({self.detail})"]
        lines += [f"note:   {self.note}"] if self.note else []
        return "\n".join(lines + [f"  {name:<7} {text}" for name, text in self.backends.items()])


def explain_problem(problem: AnyProblem, forced: str | None) -> Explanation:
    choice = resolve(problem, forced)
    match = choice.match
    source, detail = "heuristic", "lowest estimate for its bucket of sizes; no table entry applies"
    if problem.batch_invariant:
        detail = "lowest estimate among the batch-invariant kernels for these weights"
    if match:
        nearness = "" if match.exact else ", the nearest bucket"
        borrowed = problem.dtype == torch.float16 and "bfloat16" in match.key.split()
        tuned = "tuned in bfloat16, which runs as fast," if borrowed else "tuned"
        source, detail = match.source, f"{match.path}, {tuned} at {match.rows} rows{nearness}"
    if forced:
        source, detail = "forced", f"its kernel by {source}: {detail}"
    return Explanation(
        f"{problem}, on {problem.device.name}",
        choice.candidate.kernel,
        source,
        detail,
        {name: _standing(backend, problem, choice) for name, backend in BACKENDS.items()},
        _SLOWER_PATHS.get(choice.candidate.backend.name, "") if problem.is_quantized else "",
    )


def _standing(backend: Backend, problem: AnyProblem, choice: Choice) -> str:
    if reasons := refusals(backend, problem):
        return f"refuses: {'; '.join(reasons)}"
    match = choice.match
    if match and (stored := stored_candidate(match, problem, bucket_of(problem), backend)):
        candidate, timing = stored
        return f"{candidate.name}: {timing.microseconds:.1f} us measured"
    best = candidates_of([backend], problem)[0]
    if backend.is_opt_in:
        return f"{best.name}: not timed; runs only when forced or tuned"
    if gives_way(backend, problem):
        return f"{best.name}: runs only when forced, since {backend.yields_to} takes this call"
    return f"{best.name}: about {best.estimate_us:.0f} us estimated"
