"""The contract for kernels: a backend is a list of families, and a family offers candidates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from gemm_dispatch.formats import kernels_format
from gemm_dispatch.layer_problem import AnyProblem
from gemm_dispatch.problem import Device, Problem

P = TypeVar("P", bound=AnyProblem)
V = TypeVar("V")

Kernel = Callable[..., None]
"""Takes arrays that are laid out as its problem says, whatever their own shapes are.

| Problem | Arguments |
| `Problem` | `x, w, bias, counts, out`, and then fp32 `row_weights` if it weighs rows |
| `LayerProblem` | its `LayerTensors` |
| `PrenormProblem` | `a, b, d, s` |
"""

FormatPair = tuple[str | None, str | None]
"""The formats of the weights and of the rows that they multiply; None for a plain one."""
PLAIN: FormatPair = None, None
FP8 = [(name, name) for name in ("fp8_block", "fp8_block_ue8m0", "fp8")]
NIBBLES = [(name, None) for name in ("int4", "int4_zp", "mxfp4", "nvfp4")]
BF12: FormatPair = "bf12", None
NIBBLES_FP8 = [("int4_fp8", "fp8"), ("mxfp4_fp8", "fp8")]


class Family(ABC, Generic[P]):
    """Kernels that solve one kind of problem in one way. Only `prepare` needs the card."""

    kind: str
    solves: type[P]
    revisions: Mapping[str | None, int] = {}
    """By the weights' format, from 1. Raising one makes its stored timings stale."""
    suits_nearby_sizes = True
    """Otherwise a kernel that won at another size is used only if it is plausible at this one."""

    def revision(self, formats: Collection[str | None]) -> int:
        return 1 + sum(self.revisions.get(kernels_format(format), 1) - 1 for format in formats)

    def has(self, name: str) -> bool:
        """Whether a kernel's name is this family's, among its backend's for these problems."""
        return True

    @abstractmethod
    def refusals(self, problem: P) -> list[str]:
        """Every reason not to take `problem`. Fewer rows in the same layout never add one.

        The methods below are asked only if there is none.
        """

    @abstractmethod
    def offers(self, problem: P, name: str) -> bool:
        """Whether that kernel takes `problem`. It estimates nothing, and so is quick."""

    @abstractmethod
    def estimates(self, problem: P) -> dict[str, float]:
        """By stable name, the µs of the plausible kernels for `problem`."""

    @abstractmethod
    def prepare(self, problem: P, name: str) -> Kernel:
        """Binds a kernel that it offers to a `problem` that is not empty."""


class GemmFamily(Family[Problem], Generic[V]):
    """One GEMM, in variants of type `V`."""

    kind, solves = "gemm", Problem
    formats: Collection[FormatPair] | None = (PLAIN,)
    """Those that it takes; None for any."""
    names: Collection[str] = ()
    """Of every variant that can be half of a layer."""

    def refusals(self, problem: Problem) -> list[str]:
        weights, rows = pair = problem.w.format, problem.x.format
        if self.formats is None or pair in self.formats:
            return self.limits(problem)
        is_known = any(weights == taken for taken, _ in self.formats)
        return [f"takes no {weights} weights" + f" with {rows or 'plain'} activations" * is_known]

    @abstractmethod
    def limits(self, problem: Problem) -> list[str]:
        """Its refusals of a problem in formats that it takes."""

    @abstractmethod
    def variants(self, problem: Problem) -> Mapping[str, V]:
        """By name, those that take `problem`."""

    @abstractmethod
    def estimate_us(self, problem: Problem, variant: V) -> float: ...

    def offers(self, problem: Problem, name: str) -> bool:
        return name in self.variants(problem)

    def estimates(self, problem: Problem) -> dict[str, float]:
        return {
            name: self.estimate_us(problem, each) for name, each in self.variants(problem).items()
        }


@dataclass(eq=False)
class Backend:
    name: str
    missing: Callable[[Device], str | None] = field(repr=False)
    """Why it cannot run on a device at all, or None if it can."""
    families: tuple[Family[Any], ...] = field(repr=False)
    """Of those for one kind of problem, the most fused is first, and the last takes the most."""
    is_opt_in: bool = False
    """Whether a call gets it only when it is forced, or when a table names it."""
    is_capturable: bool = True
    """Whether a CUDA graph can hold its calls."""
    yields_to: str | None = None
    """A backend that is always quicker. What that one takes, this gets only when forced."""

    def families_for(self, problem: AnyProblem) -> list[Family[Any]]:
        return [family for family in self.families if family.solves is type(problem)]


@dataclass(frozen=True)
class Candidate:
    backend: Backend
    family: Family[Any]
    name: str
    estimate_us: float = field(default=0, compare=False)
    """0 for one that a table named."""

    @property
    def kernel(self) -> str:
        """The name that tables and `explain` use."""
        return f"{self.backend.name}/{self.name}"

    def revision(self, problem: AnyProblem) -> int:
        return self.family.revision(problem.formats)

    def prepare(self, problem: AnyProblem) -> Kernel:
        return (
            (lambda *arrays: None) if problem.is_empty else self.family.prepare(problem, self.name)
        )
