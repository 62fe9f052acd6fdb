"""The contract that every backend meets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from gemm_dispatch.backends import composed
from gemm_dispatch.backends.extension import why_no_steps
from gemm_dispatch.backends.layer import Steps
from gemm_dispatch.backends.layer_steps import NativeSteps, TorchSteps
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.prenorm_problem import PrenormProblem
from gemm_dispatch.problem import Array, Device, Problem

Kernel = Callable[..., None]
"""Takes `x, w, bias, counts, out`, laid out as its problem says whatever their own shapes are.

The fp32 `row_weights` follow if it weighs rows.
"""

LayerKernel = Callable[
    [Tensor, Array, Array, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor],
    None,
]
"""Takes `hidden, w13, w2, topk_weights, topk_ids, w13_bias, w2_bias, expert_map, out`."""

PrenormKernel = Callable[[Tensor, Tensor, Tensor, Tensor], None]
"""Takes `a, b, d, s`."""


class Backend(ABC):
    name: str
    revision: int
    """Raise it when the kernels' speed changes: timings stored for another revision are stale."""
    is_opt_in = False
    """Whether a call gets it only when it is forced, or when a table names it."""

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

    # The same three for a whole layer. A backend that overrides them, to add fused kernels, is
    # only asked for candidates when the problem multiplies something.

    def layer_refusals(self, problem: LayerProblem) -> list[str]:
        return composed.refusals(self, problem)

    def layer_candidates(self, problem: LayerProblem, every_pair: bool) -> dict[str, float]:
        """Unless `every_pair`, only pairs of the likeliest kernels for its two GEMMs."""
        return composed.candidates(self, problem, every_pair)

    def prepare_layer(self, problem: LayerProblem, candidate: str) -> LayerKernel:
        return composed.prepare(self, problem, candidate)

    def layer_steps(self, chunk: LayerProblem) -> Steps:
        """What runs around its GEMMs in a composed layer."""
        return TorchSteps(chunk) if why_no_steps(chunk.device) else NativeSteps(chunk)

    # And for the pre-norm GEMM.

    def prenorm_refusals(self, problem: PrenormProblem) -> list[str]:
        return ["has no pre-norm kernel"]

    def prenorm_candidates(self, problem: PrenormProblem) -> dict[str, float]:
        return {}

    def prepare_prenorm(self, problem: PrenormProblem, candidate: str) -> PrenormKernel:
        raise ValueError(f"{self.name} has no pre-norm kernel {candidate!r}")
