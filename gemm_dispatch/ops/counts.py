"""The forms that `expert_counts` and `offsets` come in, and the checks on their values."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from gemm_dispatch.problem import Counts
from gemm_dispatch.torch_versions import is_compiling

CountsLike = Tensor | Sequence[int]


def counts_name(cumulative: bool) -> str:
    return "offsets" if cumulative else "expert_counts"


def as_counts(expert_counts: CountsLike | None, offsets: CountsLike | None) -> tuple[Tensor, bool]:
    """The one that was given, as a tensor, and whether it is cumulative."""
    cumulative = offsets is not None
    given = offsets if cumulative else expert_counts
    if cumulative == (expert_counts is not None):
        came = "both" if cumulative else "neither"
        raise ValueError(f"expected exactly one of expert_counts and offsets, got {came}")
    if isinstance(given, Tensor):
        return given, cumulative
    name = counts_name(cumulative)
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"{name} must be a tensor or a list of ints, got {type(given).__name__}")
    if not is_compiling():  # which would then hold for these values alone
        given = [_as_int64(name, entry) for entry in given]
    elif any(isinstance(entry, float) for entry in given):
        raise TypeError(f"{name} must hold ints, got a float")
    return torch.tensor(given, dtype=torch.int64, device="cpu"), cumulative


def _as_int64(name: str, entry: int) -> int:
    try:
        value = operator.index(entry)
    except TypeError:
        raise TypeError(f"{name} must hold ints, got {entry!r}") from None
    if abs(value) >= 2**63:
        raise ValueError(f"{name} must hold 64-bit ints, got {value}")
    return value


def describe_counts(counts: Tensor, cumulative: bool, capacity: int | None) -> Counts:
    if counts.is_cpu:
        return Counts(True, cumulative, torch.int64, 1, capacity)
    return Counts(False, cumulative, counts.dtype, counts.stride(0), capacity)


def require_counts_type(counts: Tensor, cumulative: bool, device: torch.device) -> None:
    name = counts_name(cumulative)
    if counts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have dtype int32 or int64, got {counts.dtype}")
    if counts.device != device and counts.device.type != "cpu":
        raise ValueError(f"{name} must be on x's device {device} or the CPU, got {counts.device}")


def require_counts_fit(counts: Tensor, cumulative: bool, x_shape: Sequence[int]) -> None:
    """Reads the values, so it synchronises if they are on a GPU."""
    if len(x_shape) == 3:
        _require_masked_fit(counts.tolist(), x_shape[1])
    else:
        _require_ragged_fit(counts.tolist(), cumulative, x_shape[0])


def _require_masked_fit(counts: list[int], capacity: int) -> None:
    for expert, count in enumerate(counts):
        if not 0 <= count <= capacity:
            raise ValueError(
                f"expert_counts must be from 0 to the buffers' M = {capacity}, "
                f"got {count} for expert {expert}"
            )


def _require_ragged_fit(values: list[int], cumulative: bool, rows: int) -> None:
    sizes = [b - a for a, b in itertools.pairwise([0, *values])] if cumulative else values
    if min(sizes, default=0) < 0:
        expert = next(e for e, size in enumerate(sizes) if size < 0)
        rule = "start at 0 or more and never decrease" if cumulative else "not be negative"
        raise ValueError(
            f"{counts_name(cumulative)} must {rule}, got {values[expert]} for expert {expert}"
        )
    if sum(sizes) > rows:
        raise ValueError(
            f"{counts_name(cumulative)} must cover at most x's {rows} rows, got {sum(sizes)}"
        )
