"""Plans a call that differs from a known one only in its rows, without checking it again.

Checks take longer than a call, and what passes them with 2 rows does with more.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.dispatch.plans import Plan, cached_plan, make_plan, remember
from gemm_dispatch.layer_problem import AnyProblem
from gemm_dispatch.ops import checks

Key = tuple[tuple[Any, ...], tuple[Hashable, ...]]
"""The signatures of the tensors that grow with the rows, the activations' first; and the rest."""


def first_plan(
    key: Key, problem: AnyProblem, out_shape: tuple[int, ...], forced: str | None
) -> Plan:
    plan = make_plan(key, problem, out_shape, forced)
    if _rows(key):
        remember(_for_any_rows(key), plan)
    return plan


def resized_plan(key: Key, out: Tensor | None, forced: str | None) -> Plan | None:
    if not (rows := _rows(key)) or not (known := cached_plan(_for_any_rows(key))):
        return None
    if out is not None:
        checks.require_distinct_elements(out)
    return make_plan(key, known.problem.resized(rows), (rows, *known.out_shape[1:]), forced)


def _rows(key: Key) -> int:
    rows = _height(key[0][0])
    return rows if 1 < rows <= checks.MAX_SIZE else 0


def _for_any_rows(key: Key) -> Hashable:
    growing, rest = key
    rows = _height(growing[0])
    return rest, *[_without(rows, signature) for signature in growing]


def _height(signature: Any) -> int:
    """If it is a matrix's, plain or quantised; otherwise 0."""
    if not isinstance(signature, tuple):
        return 0
    shape, parts = signature[0], signature[1:]
    if not isinstance(shape, torch.Size):
        return _height(parts[0])
    return shape[0] if len(shape) == 2 else 0


def _without(rows: int, signature: Any) -> Any:
    if _height(signature) != rows:
        return signature
    shape, rest = signature[0], signature[1:]
    if isinstance(shape, torch.Size):
        return shape[1], rest
    return shape, *[_without(rows, part) for part in rest]
