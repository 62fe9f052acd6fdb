"""The plan cache: from a call's signature straight to a prepared kernel."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from gemm_dispatch.backends.layer.fused import plan_gemms
from gemm_dispatch.backends.steps.quantize import plan_quantizer
from gemm_dispatch.dispatch import buckets
from gemm_dispatch.dispatch.cache import Cache
from gemm_dispatch.dispatch.candidates import LAST_RESORT, compiled_backends, refusals
from gemm_dispatch.dispatch.misses import record_miss
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.results import allocator
from gemm_dispatch.layer_problem import AnyProblem


class Plan(NamedTuple):
    kernel: Callable[..., None]
    new_result: Callable[[], Tensor]
    problem: AnyProblem
    out_shape: tuple[int, ...]


_plans: Cache[Plan] = Cache()
cached_plan, remember = _plans.get, _plans.put
_warned_of_torch = False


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


def forget_plans() -> None:
    for cache in Cache.instances:
        cache.clear()
    for cached in (buckets.up_to, plan_gemms, plan_quantizer):
        cached.cache_clear()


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
