"""The ways to compute one product, and one token's pass through several experts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import gemm_dispatch
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.ixformer import api as ixformer_api
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.jobs.shapes import Shape
from gemm_dispatch.tune.timer import Call
from gemm_dispatch.tune.workloads.arrays import plain
from gemm_dispatch.tune.workloads.contiguous import contiguous_calls
from gemm_dispatch.tune.workloads.reference import Reference

LOOP, ONE_MM, GROUPED = "loop of F.linear", "one torch.mm", "gemm_dispatch.group_gemm"
_KN, _NK = "[K, N]", "[N, K]"

Arguments = Sequence[tuple[Tensor, ...]]
"""Those of each call, with another copy of the weights in each."""


@dataclass(frozen=True)
class Entrant:
    name: str
    weights: str
    """How they are stored."""
    calls: Sequence[Call]
    capturable: bool = True
    kernel: str | None = None
    """The dispatcher's choice, if the call is ours."""
    as_tensor: Callable[[Any], Tensor] = lambda result: result


@dataclass
class Lineup:
    """Entrants that all have the same right answer."""

    reference: Reference
    result_shape: torch.Size
    entrants: list[Entrant] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)
    """Why each of the others is not entered."""

    def add(
        self, name: str, weights: str, function: Callable[..., Any], each: Arguments, **traits: Any
    ) -> None:
        calls = [functools.partial(function, *arguments) for arguments in each]
        self.entrants.append(Entrant(name, weights, calls, **traits))

    def add_ours(self, op: str, weights: str, each: Arguments, backend: str | None = None) -> None:
        name = f'{op}(backend="{backend}")' if backend else f"gemm_dispatch.{op}"
        try:
            choice = gemm_dispatch.explain(op, *each[0], backend=backend)
        except ValueError as refusal:
            self.absent[name] = str(refusal)
            return
        function = functools.partial(getattr(gemm_dispatch, op), backend=backend)
        capturable = BACKENDS[choice.backend].is_capturable
        self.add(name, weights, function, each, capturable=capturable, kernel=choice.kernel)


def matmul_lineup(shape: Shape, device: Device) -> Lineup:
    key = Key("batched_gemm", shape.dtype, 1, shape.n, shape.k)
    calls = contiguous_calls(key, shape.m, device.handle)
    x = plain(calls[0].x)[0]
    nk = [(x, plain(call.w)[0]) for call in calls]
    kn = [(x, weight.T.contiguous()) for _, weight in nk]

    lineup = Lineup(Reference(calls[0], strict=False), calls[0].out.shape)
    lineup.add("torch.matmul", _KN, torch.matmul, kn)
    lineup.add("torch.mm", _KN, torch.mm, kn)
    lineup.add("F.linear", _NK, functional.linear, nk)
    for backend in (None, *BACKENDS):
        if backend and (missing := BACKENDS[backend].missing(device)):
            lineup.absent[f"backend {backend}"] = missing
        else:
            lineup.add_ours("gemm", _KN, kn, backend)
            lineup.add_ours("linear", _NK, nk, backend)
    for name, weights, found, each in (
        ("ixformer.matmul", _KN, ixformer_api.find("matmul"), kn),
        ("ixformer.linear", _NK, ixformer_api.find("linear"), nk),
    ):
        if isinstance(found, str):
            lineup.absent[name] = found
        else:
            read = ixformer_api.as_tensor
            lineup.add(name, weights, found, each, capturable=False, as_tensor=read)
    return lineup


def decode_lineup(shape: Shape, device: Device) -> Lineup:
    """One token, which goes to each of `shape.experts`."""
    key = Key("batched_gemm", shape.dtype, shape.groups, shape.n, shape.k)
    calls = contiguous_calls(key, 1, device.handle)
    token = plain(calls[0].x)[0]
    rows = token.repeat(shape.groups, 1)
    counts = torch.ones(shape.groups, dtype=torch.int32, device=device.handle)
    copies = [plain(call.w) for call in calls]

    reference = Reference(replace(calls[0], x=rows[:, None]), strict=False)
    lineup = Lineup(reference, calls[0].out.shape)
    lineup.add(LOOP, "E x [N, K]", _loop, [(token, *w) for w in copies], as_tensor=torch.stack)
    lineup.add(ONE_MM, "[E * N, K]", torch.mm, [(token, w.flatten(0, 1).T) for w in copies])
    lineup.add_ours("group_gemm", "[E, N, K]", [(rows, w, counts) for w in copies])
    return lineup


def _loop(token: Tensor, *experts: Tensor) -> list[Tensor]:
    return [functional.linear(token, weight) for weight in experts]
