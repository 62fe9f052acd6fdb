"""Carries `QuantizedTensor`s through torch's dispatcher, which knows only tensors and scalars."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from gemm_dispatch.formats.format import MOST_PARTS
from gemm_dispatch.quant.tensor import QuantizedTensor

_Result = TypeVar("_Result")
_PARTS = (
    "Tensor {0}",
    *(f"Tensor? {{0}}_part{at}" for at in range(1, MOST_PARTS)),  # vmap takes no list of tensors
    "str? {0}_format",
    "SymInt {0}_k",
    "ScalarType {0}_dtype",
    "int {0}_group_size",
    "int {0}_block_rows",
)


class Schema:
    """An op's arguments as torch declares them, with one more type: `Array`, quantised or not."""

    def __init__(self, arguments: str) -> None:
        declared = [argument.split() for argument in arguments.split(",")]
        self.names = [name for _, name in declared]
        self.text = ", ".join(
            ", ".join(_PARTS).format(name) if kind == "Array" else f"{kind} {name}"
            for kind, name in declared
        )
        self._is_array = [kind == "Array" for kind, _ in declared]

    def flatten(self, args: Sequence[Any]) -> list[Any]:
        flat = []
        for is_array, arg in zip(self._is_array, args, strict=True):
            flat += _take_apart(arg) if is_array else [arg]
        return flat

    def taking_flat(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        """`function`, for flattened arguments. Any that follow them are passed on."""
        if not any(self._is_array):
            return function

        def call(*flat: Any) -> _Result:
            rest = iter(flat)
            args = [
                _put_together(*itertools.islice(rest, len(_PARTS))) if is_array else next(rest)
                for is_array in self._is_array
            ]
            return function(*args, *rest)

        return call


def _take_apart(array: Tensor | QuantizedTensor) -> list[Any]:
    if not isinstance(array, QuantizedTensor):
        return [array, *[None] * (MOST_PARTS - 1), None, 0, array.dtype, 0, 0]
    parts = [*array.parts, *[None] * (MOST_PARTS - len(array.parts))]
    return [*parts, array.format, array.shape[-1], array.dtype, array.group_size, array.block_rows]


def _put_together(*flat: Any) -> Tensor | QuantizedTensor:
    parts, (format, *meaning) = (
        [part for part in flat[:MOST_PARTS] if part is not None],
        flat[MOST_PARTS:],
    )
    return parts[0] if format is None else QuantizedTensor.of_parts(format, parts, *meaning)
