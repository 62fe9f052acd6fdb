"""The entries of torch and of gemm_dispatch. Each function is given a case's first call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import gemm_dispatch
from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry, counts_of
from benchmarks.records import EAGER
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.contract import Candidate
from gemm_dispatch.layer_problem import AnyProblem
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.search import plausible_candidates
from gemm_dispatch.tune.workloads.arrays import plain
from gemm_dispatch.tune.workloads.base import Operands
from gemm_dispatch.tune.workloads.gemm import GemmOperands
from gemm_dispatch.tune.workloads.layer import LayerOperands
from gemm_dispatch.tune.workloads.prenorm import PrenormOperands


def loop(case: Case, first: GemmOperands) -> list[Entry]:
    """An eager matmul for each expert that has rows, with the counts already on the host."""

    def bind(call: GemmOperands) -> Bound:
        ends = itertools.accumulate(counts_of(call).tolist(), initial=0)
        spans = [(e, slice(a, b)) for e, (a, b) in enumerate(itertools.pairwise(ends)) if b > a]
        x, w = plain(call.x), plain(call.w)

        def run() -> Tensor:
            for expert, rows in spans:
                torch.mm(x[rows], w[expert].T, out=call.out[rows])
            return call.out

        return Bound(run)

    return [Entry("", bind, eager=True)]


def plain_torch(case: Case, first: Operands) -> list[Entry]:
    """`torch._grouped_mm`, the layer composed on it, or the dense op."""
    eager = not first.baseline_is_capturable()
    return [Entry(EAGER if eager else "", lambda call: Bound(call.baseline()), eager)]


def int_mm(case: Case, first: GemmOperands) -> list[Entry]:
    """`torch._int_mm`, and then a multiplication if there are scales."""

    def bind(call: GemmOperands) -> Bound:
        a, b, *scales = _integer_arguments(call)
        if scales:
            return Bound(lambda: torch._int_mm(a, b) * scales[0])
        return Bound(functools.partial(torch._int_mm, a, b))

    return [Entry("_int_mm", bind)]


def _integer_arguments(call: GemmOperands) -> tuple[Tensor, ...]:
    x, b = call.x[0], plain(call.w)[0].T
    return (x.values, b, x.scales.to(x.dtype)) if isinstance(x, QuantizedTensor) else (x, b)


def installed(case: Case, first: GemmOperands) -> list[Entry]:
    """The public op, on whatever kernel it chooses."""

    def spell(
        call: GemmOperands,
    ) -> tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Tensor]]:
        if call.counts is not None:
            return gemm_dispatch.group_gemm, (call.x, call.w, call.counts), {"out": call.out}
        if case.dtype == "int32":
            return gemm_dispatch.int_matmul, _integer_arguments(call), {}
        if case.format:
            return gemm_dispatch.int_scaled_matmul, _integer_arguments(call), {}
        if case.groups == 1:
            return gemm_dispatch.gemm, (call.x[0], plain(call.w)[0].T), {"out": call.out[0]}
        return gemm_dispatch.batched_gemm, (call.x, plain(call.w).mT), {"out": call.out}

    def bind(call: GemmOperands) -> Bound:
        op, args, out = spell(call)
        if case.suite == "host":  # allocating is part of the host's work, as in `torch.mm`
            return Bound(functools.partial(op, *args))
        return Bound(functools.partial(op, *args, **out))

    op, args, out = spell(first)
    return chosen(bind, op, *args, **out)


def installed_layer(case: Case, first: LayerOperands) -> list[Entry]:
    def arguments(call: LayerOperands) -> tuple[Any, ...]:
        return call.x, call.w13, call.w2, call.topk_weights, call.topk_ids

    def keywords(call: LayerOperands) -> dict[str, Any]:
        return {"expert_map": call.expert_map, "out": call.out}

    def bind(call: LayerOperands) -> Bound:
        return Bound(functools.partial(gemm_dispatch.fused_moe, *arguments(call), **keywords(call)))

    return chosen(bind, gemm_dispatch.fused_moe, *arguments(first), **keywords(first))


def invariant_layer(case: Case, first: LayerOperands) -> list[Entry]:
    with gemm_dispatch.batch_invariant():
        (entry,) = installed_layer(case, first)

    def bind(call: LayerOperands) -> Bound:
        return Bound(gemm_dispatch.batch_invariant()(entry.bind(call).run))

    return [replace(entry, bind=bind)]


def installed_permute102(case: Case, first: GemmOperands) -> list[Entry]:
    op = gemm_dispatch.permute102_baddbmm_permute102

    def arguments(call: GemmOperands) -> tuple[Any, ...]:
        return call.bias, plain(call.x).transpose(0, 1), plain(call.w).mT

    def bind(call: GemmOperands) -> Bound:
        multiply = functools.partial(op, *arguments(call))
        return Bound(lambda: multiply().transpose(0, 1))

    return chosen(bind, op, *arguments(first))


def installed_prenorm(case: Case, first: PrenormOperands) -> list[Entry]:
    op = gemm_dispatch.tf32_hc_prenorm_gemm

    def bind(call: PrenormOperands) -> Bound:
        a, b, d, s = call

        def run() -> Tensor:
            op(a, b, d, s)
            return call.out

        return Bound(run)

    return chosen(bind, op, *first)


def chosen(
    bind: Callable[[Any], Bound], op: Callable[..., Any], *args: Any, **kwargs: Any
) -> list[Entry]:
    """The entry of a public op, named for the kernel that these arguments get."""
    choice = gemm_dispatch.explain(op, *args, **kwargs)
    eager = not BACKENDS[choice.backend].is_capturable
    return [Entry(choice.kernel, bind, eager=eager, source=choice.source)]


def candidates(case: Case, first: Operands, within: float) -> list[Entry]:
    def bind(kernel: Callable[..., None], call: Operands) -> Bound:
        def run() -> Tensor:
            kernel(*call)
            return call.out

        return Bound(run)

    return candidates_for(first.problem(), bind, within)


def candidates_for(
    problem: AnyProblem, bind: Callable[[Callable[..., None], Any], Bound], within: float
) -> list[Entry]:
    def entry(candidate: Candidate) -> Entry:
        prepare = functools.cache(lambda: candidate.prepare(problem))
        return Entry(
            candidate.kernel,
            lambda call: bind(prepare(), call),
            eager=not candidate.backend.is_capturable,
            estimate_us=candidate.estimate_us,
        )

    return list(map(entry, plausible_candidates(problem, within)))


def plain_mm(case: Case, first: GemmOperands) -> list[Entry]:
    """The yardstick of host time: one `torch.mm` of as many rows."""

    def bind(call: GemmOperands) -> Bound:
        return Bound(functools.partial(torch.mm, plain(call.x), plain(call.w)[0].T))

    return [Entry("mm", bind)]
