"""What a layer must be for us to run it, in any engine."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import torch

from gemm_dispatch import Activation, available_backends
from gemm_dispatch.integrations.engines.schemes import Scheme, Unsupported
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES


def has_tuned_kernels() -> bool:
    return "hopper" in available_backends()


def require_defaults(config: Any, handled: Collection[str]) -> None:
    """Of a dataclass's other fields, so that an option that we do not know is never ignored."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in handled and value not in (None, field.default):
            raise Unsupported(f"{field.name} is {value}")


def activation(function: str, gating: str, **constants: float | None) -> Activation:
    """Constants that are None keep their defaults."""
    given = {name: value for name, value in constants.items() if value is not None}
    try:
        return Activation(function, gating, **given)
    except ValueError as error:
        raise Unsupported(f"of the activation, {error}") from None


def require_kernels(scheme: Scheme, dtype: torch.dtype, hidden: int, inner: int) -> None:
    if dtype not in HALF_DTYPES:
        raise Unsupported("our tuned kernels take a model in bfloat16 or float16")
    # Rows are whole vectors in any format.
    multiple = 2 * VECTOR_BYTES if scheme.format else VECTOR_BYTES // dtype.itemsize
    group_size = (scheme.weights and scheme.weights.group_size) or 1
    if hidden % math.lcm(multiple, group_size if scheme.is_packed else 1):
        raise Unsupported(f"our tuned kernels take no hidden size of {hidden} in this format")
    # No block holds both gate and up, and no group is cut between ranks.
    if inner % math.lcm(multiple, group_size):
        raise Unsupported(f"our tuned kernels take no intermediate size of {inner} in this format")
    if not has_tuned_kernels():
        raise Unsupported("we have no tuned kernels here; see `python -m gemm_dispatch`")
