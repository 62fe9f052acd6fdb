"""The contract that every backend meets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from gemm_dispatch.problem import Device, Problem

Kernel = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor], None]
"""Takes `x, w, bias, counts, out`, laid out as its problem says whatever their own shapes are."""


class Backend(ABC):
    name: str
    revision: int
    """Raise it when the kernels' speed changes: timings stored for another revision are stale."""

    @abstractmethod
    def missing(self, device: Device) -> str | None:
        """Why this backend cannot run on `device` at all, or None if it can."""

    @abstractmethod
    def refusals(self, problem: Problem) -> list[str]:
        """Every reason not to take `problem`. Pure: it needs neither the card nor the kernels."""

    @abstractmethod
    def candidates(self, problem: Problem) -> dict[str, float]:
        """Each kernel that takes an accepted `problem`, by stable name, with its estimated µs."""

    @abstractmethod
    def prepare(self, problem: Problem, candidate: str) -> Kernel:
        """Binds one of `candidates(problem)` to a `problem` that is not empty."""
