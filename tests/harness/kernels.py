"""Runs a test's body once for each candidate kernel, through the public ops."""

import collections
import contextlib
import random
import re
import sys
import textwrap
from unittest import mock

import pytest
import torch

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.layer import paired
from gemm_dispatch.backends.layer.paired import PairedFamily
from gemm_dispatch.dispatch import plans
from gemm_dispatch.dispatch.candidates import candidates_of
from gemm_dispatch.dispatch.resolver import Choice, resolve
from harness.memory import poisoned_allocations

ALLOCATING_OPS = ("linear", "int_matmul", "int_scaled_matmul")

selection = re.compile("")
trials = collections.Counter()
failures = collections.Counter()


def card_is_usable():
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def every_candidate(backend, problem):
    """Even a layer's pairs of kernels that are not plausible."""
    with mock.patch.object(paired, "_PLAUSIBLE_HALVES", sys.maxsize):
        return candidates_of([backend], problem)


def candidates_to_try(backend, problem):
    """What `backend` offers and, for a layer, each fused kernel that it thinks too slow to pair."""
    plausible, tried, seen = set(candidates_of([backend], problem)), [], set()
    for candidate in every_candidate(backend, problem):
        kind = candidate.family.kind
        if kind == "composed" or not isinstance(candidate.family, PairedFamily):
            tried += [candidate] * (candidate in plausible)
            continue
        first, second = candidate.family.pairs[candidate.name]
        # The second GEMM of a sorted layer is a plain one, which the GEMM tests cover.
        halves = {(kind, 1, first), (kind, 2, second if kind == "direct" else None)}
        if kind == "trailed":  # its first is a sorted layer's
            halves = {(kind, 2, second)}
        if not halves <= seen:
            tried.append(candidate)
            seen |= halves
    return tried


@contextlib.contextmanager
def preferring(candidate):
    """Every thread's calls get `candidate` where it takes them, and the usual choice elsewhere."""
    served = []

    def resolve_to_candidate(problem, forced):
        for offered in every_candidate(candidate.backend, problem):
            if offered.name == candidate.name:
                served.append(problem)
                return Choice(offered, None)
        return resolve(problem, forced)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "resolve", resolve_to_candidate)
        patch.setattr(plans, "_warned_of_torch", True)
        plans.forget_plans()
        try:
            yield
        finally:
            plans.forget_plans()
    assert served, "no call reached this kernel"


def every_kernel(problem, *, without=(), seed=None):
    """Yields a context for each candidate that takes `problem`, except the backends `without`.

        for kernel in every_kernel(case.problem()):
            with kernel:
                case.check(case())

    An error inside a context is held until the loop ends, so that it hides no other kernel's.
    With a `seed`, it yields just one of them, at random.
    """
    __tracebackhide__ = True
    backends = [backend for name, backend in BACKENDS.items() if name not in without]
    offered = (c for backend in backends for c in candidates_to_try(backend, problem))
    candidates = [c for c in offered if selection.match(c.kernel)]
    if not candidates:
        pytest.skip("none of the kernels built and selected takes this problem")
    if seed is not None:
        candidates = [random.Random(seed).choice(candidates)]
    errors = {}
    for candidate in candidates:
        yield _trial(candidate, problem.device, errors)
        if errors and problem.device.is_cuda and not card_is_usable():
            break
    if errors:
        heading = f"{len(errors)} of {len(candidates)} kernels failed {problem}"
        raise AssertionError("\n".join([heading, *(f"{k}: {e}" for k, e in errors.items())]))


@contextlib.contextmanager
def _trial(candidate, device, errors):
    tally = device.handle.type, candidate.kernel
    trials[tally] += 1
    try:
        with preferring(candidate):
            yield candidate
            if device.is_cuda:
                torch.cuda.synchronize(device.handle)  # so that a fault is blamed on its kernel
    except Exception as error:
        failures[tally] += 1
        errors[candidate.kernel] = textwrap.shorten(f"{type(error).__name__}: {error}", 500)


def check_every_kernel(case, *, out="row", expected=None, **which):
    """Checks `case` against float64, or with `expected(result)`, on every kernel.

    `out` is the layout of a guarded output; None, like `linear`, has the op allocate its own.
    `which` goes to `every_kernel`.
    """
    __tracebackhide__ = True
    guarded = case.new_out(out) if out and case.op not in ALLOCATING_OPS else None
    kwargs = {"out": guarded.tensor} if guarded else {}
    for kernel in every_kernel(case.problem(**kwargs), **which):
        with kernel:
            with poisoned_allocations():
                result = case(**kwargs)
            if guarded:
                assert result is guarded.tensor
                result = guarded.take()
            assert guarded or result.is_contiguous()
            (expected or case.check)(result)
