"""What a contestant enters in a race."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.workloads.gemm import GemmOperands


class Bound(NamedTuple):
    """One call, with all that is not timed (padding, sorting, metadata) already done."""

    run: Callable[[], Tensor]
    rows: Tensor | None = None
    """Where the real rows are in a padded result."""


@dataclass(frozen=True)
class Entry:
    variant: str
    bind: Callable[[Any], Bound]
    """Takes the `Operands` of its suite's kind."""
    eager: bool = False
    """Whether it is timed with the host's work rather than from a CUDA graph."""
    source: str = ""
    estimate_us: float | None = None
    keeps_activations: bool = False
    """Whether its layer leaves them in 16 bits, though the weights' format quantises them."""


def counts_of(call: GemmOperands) -> Tensor:
    if call.counts is None:
        raise ValueError("takes only grouped GEMMs")
    return call.counts


def quantized(tensor: AnyTensor) -> QuantizedTensor:
    if not isinstance(tensor, QuantizedTensor):
        raise ValueError("takes only quantised operands")
    return tensor


def reason(error: BaseException) -> str:
    """An exception on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
