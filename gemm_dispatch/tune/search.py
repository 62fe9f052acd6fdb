"""Finds the best kernel for one shape and number of rows."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from gemm_dispatch.dispatch.resolver import Candidate, automatic_candidates, opt_in_candidates
from gemm_dispatch.dispatch.table_file import Entry, Timing
from gemm_dispatch.layer_problem import AnyProblem, LayerProblem
from gemm_dispatch.problem import Problem
from gemm_dispatch.tune.baseline import torch_calls, torch_is_capturable
from gemm_dispatch.tune.host_memory import is_out_of_memory
from gemm_dispatch.tune.layer_workload import LayerWorkload
from gemm_dispatch.tune.prenorm_workload import PrenormWorkload
from gemm_dispatch.tune.reference import Reference
from gemm_dispatch.tune.routing import ZIPF_EXPONENTS
from gemm_dispatch.tune.timer import Call, Race, measure
from gemm_dispatch.tune.workload import Workload
from gemm_dispatch.tune.workloads import AnyOperands, AnyWorkload

MARGIN = 1.03
"""Closer times than this count as a tie, and the heuristic wins ties."""
_HOPELESS_ESTIMATE = 3.0
_FINALIST_RATIO = 1.15
_MAX_FINALISTS = 4
_ROUNDS = 5
# A layer has a candidate for each pair of GEMM kernels, and each lap is two GEMMs long.
_MAX_LAYER_CANDIDATES = 8
_LAYER_ROUNDS = 3
_LOPSIDED_ROWS_PER_EXPERT = 16
_TORCH = "torch"

RoutedWorkload = Workload | LayerWorkload
AnyKernel = Callable[..., None]
Times = Mapping[str, Sequence[float]]
"""By kernel, its µs under each routing."""


def tune(
    workload: AnyWorkload, rows: int, top_k: int, on_failure: Callable[[str, str], None]
) -> Entry | None:
    """Calls `on_failure(kernel, what)` for each wrong kernel; returns None if all were wrong."""
    suites = _suites(workload, rows, top_k)
    problem = suites[0][0].problem()
    entrants = [*_worth_timing(problem), *opt_in_candidates(problem)]
    candidates = {candidate.kernel: candidate for candidate in entrants}
    heuristic = next(iter(candidates))
    kernels = _checked_kernels(candidates.values(), problem, suites, on_failure)
    if not kernels:
        return None

    # Torch has no op for most formats, so it is timed on what they replace.
    torch_suites = suites
    if isinstance(workload, RoutedWorkload) and any(workload.key.schemes.values()):
        torch_suites = _suites(workload.unquantized, rows, top_k)
    times, finalists = _race(kernels, heuristic, problem, suites, torch_suites)
    torch_us = statistics.geometric_mean(times.pop(_TORCH))
    winners = challengers({name: times[name] for name in finalists}, heuristic)
    if winners and heuristic in kernels and _can_be_lopsided(problem):
        assert isinstance(workload, RoutedWorkload)
        contenders = {name: kernels[name] for name in (heuristic, *winners)}
        lopsided = _lopsided_times(contenders, workload, problem)
        winners = [name for name in winners if lopsided[name] <= MARGIN * lopsided[heuristic]]

    ranking = dict.fromkeys([*winners, heuristic, *_fastest_first(times)])
    timings = [
        Timing(name, candidates[name].backend.revision, statistics.geometric_mean(times[name]))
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


def _suites(workload: AnyWorkload, rows: int, top_k: int) -> Sequence[Sequence[AnyOperands]]:
    """The calls under each routing."""
    if isinstance(workload, PrenormWorkload):
        return [workload.calls(rows)]
    if isinstance(workload, LayerWorkload):
        return [workload.calls(rows, routing) for routing in ZIPF_EXPONENTS]
    routings = list(ZIPF_EXPONENTS) if workload.key.is_ragged else ["uniform"]
    return [workload.calls(rows, routing, top_k) for routing in routings]


def _fastest_first(times: Times) -> list[str]:
    return sorted(times, key=lambda name: statistics.geometric_mean(times[name]))


def _worth_timing(problem: AnyProblem) -> list[Candidate]:
    candidates = automatic_candidates(problem)
    if not problem.device.is_cuda:  # processors differ too much for estimates to rule any out
        return candidates
    if isinstance(problem, LayerProblem):
        candidates = candidates[:_MAX_LAYER_CANDIDATES]
    limit = _HOPELESS_ESTIMATE * candidates[0].estimate_us
    return [candidate for candidate in candidates if candidate.estimate_us <= limit]


def _checked_kernels(
    candidates: Iterable[Candidate],
    problem: AnyProblem,
    suites: Sequence[Sequence[AnyOperands]],
    on_failure: Callable[[str, str], None],
) -> dict[str, AnyKernel]:
    references = [(calls[0], Reference(calls[0])) for calls in suites]

    def first_fault(kernel: AnyKernel) -> str | None:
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
    kernels: Mapping[str, AnyKernel],
    heuristic: str,
    problem: AnyProblem,
    suites: Sequence[Sequence[AnyOperands]],
    torch_suites: Sequence[Sequence[AnyOperands]],
) -> tuple[dict[str, list[float]], list[str]]:
    """Times every kernel once, then torch and the finalists properly; also names the finalists."""
    routings = range(len(suites))
    contestants: dict[tuple[str, int], Sequence[Call]] = {
        (name, r): _calls(kernels[name], suites[r]) for name in kernels for r in routings
    }
    problems = dict.fromkeys(kernels, problem) | {_TORCH: torch_suites[0][0].problem()}
    contestants |= {(_TORCH, r): torch_calls(problems[_TORCH], torch_suites[r]) for r in routings}
    # An opt-in kernel may not be capturable. Its rivals then pay for the host's time as it does.
    all_eager = any(candidate.kernel in kernels for candidate in opt_in_candidates(problem))
    eager = [
        (name, r) for name, r in contestants if all_eager or _runs_eagerly(name, problems[name])
    ]
    race = Race(contestants, problem.device.handle, eager=eager)

    rough = {name: [race.first_look[name, r] for r in routings] for name in kernels}
    leaders = _fastest_first(rough)[:_MAX_FINALISTS]
    limit = _FINALIST_RATIO * statistics.geometric_mean(rough[leaders[0]])
    close = [name for name in leaders if statistics.geometric_mean(rough[name]) <= limit]
    finalists = [name for name in kernels if name == heuristic or name in close]

    timed = [*finalists, _TORCH]
    rounds = _LAYER_ROUNDS if isinstance(problem, LayerProblem) else _ROUNDS
    medians = race.run(rounds, [(name, r) for name in timed for r in routings])
    return rough | {name: [medians[name, r] for r in routings] for name in timed}, finalists


def _can_be_lopsided(problem: AnyProblem) -> bool:
    if isinstance(problem, LayerProblem):
        experts = problem.choices.map_size or problem.experts
        return problem.rows >= _LOPSIDED_ROWS_PER_EXPERT * experts
    return bool(problem.counts) and problem.rows >= _LOPSIDED_ROWS_PER_EXPERT * problem.groups


def _lopsided_times(
    kernels: Mapping[str, AnyKernel], workload: RoutedWorkload, problem: AnyProblem
) -> dict[str, float]:
    """Narrow tiles that suit small experts can be ruinous when one expert takes nearly all."""
    calls = workload.lopsided_calls(problem.rows)
    contestants = {name: _calls(kernel, calls) for name, kernel in kernels.items()}
    eager = [name for name in kernels if _runs_eagerly(name, problem)]
    return measure(contestants, workload.device, rounds=3, eager=eager)


def _calls(kernel: AnyKernel, calls: Sequence[AnyOperands]) -> list[Call]:
    return [functools.partial(kernel, *operands) for operands in calls]


def _runs_eagerly(name: str, problem: AnyProblem) -> bool:
    if isinstance(problem, Problem) and problem.counts and problem.counts.on_host:
        return True  # a graph would freeze the counts, so such callers pay for every launch
    if name == _TORCH:
        return not torch_is_capturable(problem)
    return name.startswith("torch/")
