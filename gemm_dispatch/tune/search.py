"""Finds the best kernel for one shape and number of rows."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.contract import Candidate, Kernel
from gemm_dispatch.dispatch.candidates import automatic_candidates, opt_in_candidates
from gemm_dispatch.dispatch.table_file import Entry, Timing
from gemm_dispatch.layer_problem import AnyProblem
from gemm_dispatch.tune.host_memory import is_out_of_memory
from gemm_dispatch.tune.timer import Call, Race, measure
from gemm_dispatch.tune.workloads.base import Operands, Workload
from gemm_dispatch.tune.workloads.reference import Reference

MARGIN = 1.03
"""Closer times than this count as a tie, and the heuristic wins ties."""
PLAUSIBLE = 3.0
"""A kernel may win if its estimate is within this factor of the lowest."""
_FINALIST_RATIO = 1.15
_MAX_FINALISTS = 4
_LOPSIDED_ROWS_PER_EXPERT = 16
_TORCH = "torch"

Suites = Sequence[Sequence[Operands]]
Times = Mapping[str, Sequence[float]]
"""By kernel, its µs under each routing."""


def tune(
    workload: Workload, rows: int, top_k: int, on_failure: Callable[[str, str], None]
) -> Entry | None:
    """Calls `on_failure(kernel, what)` for each wrong kernel; returns None if all were wrong."""
    suites = workload.suites(rows, top_k)
    problem = suites[0][0].problem()
    entrants = [*_worth_timing(problem, workload.most_candidates), *opt_in_candidates(problem)]
    candidates = {candidate.kernel: candidate for candidate in entrants}
    heuristic = next(iter(candidates))
    kernels = _checked_kernels(candidates.values(), problem, suites, on_failure)
    if not kernels:
        return None

    # Torch has no op for most formats, so it is timed on what they replace.
    torch_suites = workload.unquantized().suites(rows, top_k) if workload.is_quantized else suites
    times, finalists = _race(kernels, heuristic, workload, suites, torch_suites)
    torch_us = statistics.geometric_mean(times.pop(_TORCH))
    winners = challengers({name: times[name] for name in finalists}, heuristic)
    # Narrow tiles that suit small experts can be ruinous when one expert takes nearly all.
    can_be_lopsided = 0 < _LOPSIDED_ROWS_PER_EXPERT * workload.routed_experts <= problem.rows
    if winners and heuristic in kernels and can_be_lopsided:
        calls = workload.lopsided_calls(problem.rows)
        contestants = {name: _calls(kernels[name], calls) for name in (heuristic, *winners)}
        eager = [name for name in contestants if _runs_eagerly(name, workload)]
        lopsided = measure(contestants, workload.device, rounds=3, eager=eager)
        winners = [name for name in winners if lopsided[name] <= MARGIN * lopsided[heuristic]]

    ranking = dict.fromkeys([*winners, heuristic, *_fastest_first(times)])
    timings = [
        Timing(name, candidates[name].revision(problem), statistics.geometric_mean(times[name]))
        for name in ranking
        if name in times
    ]
    return Entry(tuple(timings), heuristic, torch_us)


def challengers(times: Times, heuristic: str) -> list[str]:
    """The kernels that clearly beat the heuristic's and lose under no routing, the best first."""
    if heuristic not in times:
        return _fastest_first(times)

    def wins(name: str) -> bool:
        ratios = [ours / theirs for ours, theirs in zip(times[name], times[heuristic], strict=True)]
        return statistics.geometric_mean(ratios) * MARGIN <= 1 and max(ratios) <= MARGIN

    return list(filter(wins, _fastest_first(times)))


def plausible_candidates(problem: AnyProblem, within: float = PLAUSIBLE) -> list[Candidate]:
    """Each whose estimate is at most `within` times the lowest, the lowest first."""
    found = automatic_candidates(problem)
    return [each for each in found if each.estimate_us <= within * found[0].estimate_us]


def _fastest_first(times: Times) -> list[str]:
    return sorted(times, key=lambda name: statistics.geometric_mean(times[name]))


def _worth_timing(problem: AnyProblem, most: int | None) -> list[Candidate]:
    if not problem.device.is_cuda:  # processors differ too much for estimates to rule any out
        return automatic_candidates(problem)
    return plausible_candidates(problem)[:most]


def _checked_kernels(
    candidates: Iterable[Candidate],
    problem: AnyProblem,
    suites: Suites,
    on_failure: Callable[[str, str], None],
) -> dict[str, Kernel]:
    references = [(calls[0], Reference(calls[0])) for calls in suites]

    def first_fault(kernel: Kernel) -> str | None:
        faults = (ref.check(functools.partial(kernel, *call)) for call, ref in references)
        return next(filter(None, faults), None)

    kernels = {}
    for candidate in candidates:
        try:
            kernel = candidate.prepare(problem)
            fault = first_fault(kernel)
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            fault = f"{type(error).__name__}: {error}"
        if fault is None:
            kernels[candidate.kernel] = kernel
            continue
        on_failure(candidate.kernel, fault)
        if problem.device.is_cuda:
            # Raises if the fault broke the context, for which the others would get the blame.
            torch.cuda.synchronize(problem.device.handle)
    return kernels


def _race(
    kernels: Mapping[str, Kernel],
    heuristic: str,
    workload: Workload,
    suites: Suites,
    torch_suites: Suites,
) -> tuple[dict[str, list[float]], list[str]]:
    """Times every kernel once, then torch and the finalists properly; also names the finalists."""
    routings, problem = range(len(suites)), suites[0][0].problem()
    contestants: dict[tuple[str, int], Sequence[Call]] = {
        (name, r): _calls(kernels[name], suites[r]) for name in kernels for r in routings
    }
    contestants |= {(_TORCH, r): [call.baseline() for call in torch_suites[r]] for r in routings}
    # An opt-in kernel may not be capturable. Its rivals then pay for the host's time as it does.
    all_eager = any(candidate.kernel in kernels for candidate in opt_in_candidates(problem))
    is_eager = {name: _runs_eagerly(name, workload) for name in kernels}
    is_eager[_TORCH] = workload.has_host_counts or not torch_suites[0][0].baseline_is_capturable()
    eager = [(name, r) for name, r in contestants if all_eager or is_eager[name]]
    race = Race(contestants, problem.device.handle, eager=eager)

    rough = {name: [race.first_look[name, r] for r in routings] for name in kernels}
    leaders = _fastest_first(rough)[:_MAX_FINALISTS]
    limit = _FINALIST_RATIO * statistics.geometric_mean(rough[leaders[0]])
    close = [name for name in leaders if statistics.geometric_mean(rough[name]) <= limit]
    finalists = [name for name in kernels if name == heuristic or name in close]

    timed = [*finalists, _TORCH]
    medians = race.run(workload.rounds, [(name, r) for name in timed for r in routings])
    return rough | {name: [medians[name, r] for r in routings] for name in timed}, finalists


def _calls(kernel: Kernel, calls: Sequence[Operands]) -> list[Call]:
    return [functools.partial(kernel, *operands) for operands in calls]


def _runs_eagerly(kernel: str, workload: Workload) -> bool:
    """A graph would freeze host counts, so such callers pay for every launch."""
    return workload.has_host_counts or not BACKENDS[kernel.partition("/")[0]].is_capturable
