"""What a layer must be for us to run it, in any engine."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import torch

from gemm_dispatch import Activation, available_backends, settings
from gemm_dispatch.dispatch.table import load_table, table_paths
from gemm_dispatch.integrations.engines.schemes import Scheme, Unsupported
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Device
from gemm_dispatch.quant.checks import require_model_dtype


def _require_card() -> None:
    """We have measured only Hopper, so on any other card the user decides."""
    backends = available_backends()
    if "hopper" in backends:
        return
    if "mma" not in backends:
        raise Unsupported("we have no tensor-core kernels here; see `python -m gemm_dispatch`")
    tuned = load_table(table_paths(Device.current())["user table"])
    if not (settings.serves_untuned() or any(key.startswith(LayerProblem.op) for key in tuned)):
        raise Unsupported(
            "no layer is tuned for this card; run `python -m gemm_dispatch.tune`, "
            "or set GEMM_DISPATCH_UNTUNED=1"
        )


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
    if scheme.packed_as:
        require_model_dtype(scheme.packed_as, dtype)
    # Rows are whole vectors in any format.
    multiple = (
        2 * VECTOR_BYTES if scheme.format or scheme.packed_as else VECTOR_BYTES // dtype.itemsize
    )
    group_size = (scheme.weights and scheme.weights.group_size) or 1
    if hidden % math.lcm(multiple, group_size if scheme.is_packed else 1):
        raise Unsupported(f"our fastest kernels take no hidden size of {hidden} in this format")
    # No block holds both gate and up, and no group is cut between ranks.
    if inner % math.lcm(multiple, group_size):
        raise Unsupported(
            f"our fastest kernels take no intermediate size of {inner} in this format"
        )
    _require_card()
