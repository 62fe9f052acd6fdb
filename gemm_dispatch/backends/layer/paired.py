"""A family of layers, each a kernel for the first GEMM paired with one for the second."""

from __future__ import annotations

import functools
import heapq
from abc import abstractmethod
from collections.abc import Collection
from typing import Any

from gemm_dispatch.backends.contract import Family, GemmFamily, Kernel
from gemm_dispatch.backends.layer.chunks import layer_gemms
from gemm_dispatch.backends.native.launch import on_card
from gemm_dispatch.layer_problem import LayerProblem

_PLAUSIBLE_HALVES = 3

Estimates = dict[str, float]


class PairedFamily(Family[LayerProblem]):
    """Its kernels are named `<kind>_<first>+<second>`. It refuses what `gemm` refuses."""

    solves, suits_nearby_sizes = LayerProblem, False

    def __init__(
        self, gemm: GemmFamily[Any], firsts: Collection[str], seconds: Collection[str]
    ) -> None:
        self.gemm, self.firsts, self.seconds = gemm, firsts, seconds

    @abstractmethod
    def limits(self, problem: LayerProblem) -> list[str]:
        """Its own refusals, beside `gemm`'s."""

    @abstractmethod
    def halves(self, problem: LayerProblem) -> tuple[Collection[str], Collection[str]]:
        """The first and the second kernels that take `problem`."""

    @abstractmethod
    def halves_us(self, problem: LayerProblem) -> tuple[Estimates, Estimates, float]:
        """The times of those, and of all else."""

    @abstractmethod
    def join(self, problem: LayerProblem, first: str, second: str) -> Kernel:
        """It is made and run with the problem's device current."""

    @functools.cached_property
    def pairs(self) -> dict[str, tuple[str, str]]:
        return {self._name(a, b): (a, b) for a in self.firsts for b in self.seconds}

    def has(self, name: str) -> bool:
        return name in self.pairs

    def refusals(self, problem: LayerProblem) -> list[str]:
        first, second = map(self.gemm.refusals, layer_gemms(problem))
        if not first and not second:
            return self.limits(problem)
        return [
            *(reason if reason in second else f"in w13's GEMM, {reason}" for reason in first),
            *(f"in w2's GEMM, {reason}" for reason in second if reason not in first),
        ]

    def offers(self, problem: LayerProblem, name: str) -> bool:
        (first, second), (firsts, seconds) = self.pairs[name], self.halves(problem)
        return first in firsts and second in seconds

    def estimates(self, problem: LayerProblem) -> Estimates:
        *halves, rest_us = self.halves_us(problem)
        firsts, seconds = (
            heapq.nsmallest(_PLAUSIBLE_HALVES, half.items(), key=_time) for half in halves
        )
        return {
            self._name(first, second): rest_us + first_us + second_us
            for first, first_us in firsts
            for second, second_us in seconds
        }

    def prepare(self, problem: LayerProblem, name: str) -> Kernel:
        kernel = on_card(problem.device, self.join)(problem, *self.pairs[name])
        return on_card(problem.device, kernel)

    def _name(self, first: str, second: str) -> str:
        return f"{self.kind}_{first}+{second}"


def _time(estimate: tuple[str, float]) -> float:
    return estimate[1]
