"""The plan cache: from a call's signature straight to a prepared kernel."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from gemm_dispatch.dispatch import buckets
from gemm_dispatch.dispatch.candidates import LAST_RESORT, compiled_backends, refusals
from gemm_dispatch.dispatch.misses import record_miss
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.results import allocator
from gemm_dispatch.layer_problem import AnyProblem

CAPACITY = 4096


class Plan(NamedTuple):
    kernel: Callable[..., None]
    new_result: Callable[[], Tensor]
    problem: AnyProblem
    out_shape: tuple[int, ...]


_plans: dict[Hashable, Plan] = {}
_writing = threading.Lock()
_warned_of_torch = False


def cached_plan(key: Hashable) -> Plan | None:
    try:
        return _plans.get(key)
    except TypeError:  # an unhashable argument, which the op's checks will name
        return None


def make_plan(
    key: Hashable, problem: AnyProblem, out_shape: tuple[int, ...], forced: str | None
) -> Plan:
    choice = resolve(problem, forced)
    if forced is None and not problem.is_empty:
        if problem.device.is_cuda and choice.candidate.backend.name == LAST_RESORT:
            _warn_of_torch(problem)
        if not problem.batch_invariant and (choice.match is None or not choice.match.exact):
            record_miss(problem)
    new_result = allocator(out_shape, problem.dtype, problem.device.handle)
    plan = Plan(choice.candidate.prepare(problem), new_result, problem, out_shape)
    remember(key, plan)
    return plan


def remember(key: Hashable, plan: Plan) -> None:
    with _writing:
        if len(_plans) >= CAPACITY:
            del _plans[next(iter(_plans))]  # the oldest: tracking use would slow every hit
        _plans[key] = plan


def forget_plans() -> None:
    with _writing:
        _plans.clear()
    buckets.up_to.cache_clear()


def _warn_of_torch(problem: AnyProblem) -> None:
    global _warned_of_torch
    if not _warned_of_torch:
        _warned_of_torch = True
        fallback = [backend for backend in compiled_backends() if backend.families_for(problem)][-1]
        reasons = "; ".join(refusals(fallback, problem))
        warnings.warn(
            f"gemm_dispatch is serving CUDA tensors with its torch backend, which is slow and "
            f"synchronises, because even the fallback kernel is out: {reasons}",
            RuntimeWarning,
            stacklevel=2,
        )
