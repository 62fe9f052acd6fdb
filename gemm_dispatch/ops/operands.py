"""Reads tensors' metadata: quickly for the plan cache's key, and fully for a `Problem`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable

from torch import Tensor

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.ops.checks import AnyTensor, require_distinct_elements
from gemm_dispatch.problem import VECTOR_BYTES, Operand, Quantization
from gemm_dispatch.quant.tensor import QuantizedTensor


def signature(tensor: AnyTensor | None) -> Hashable:
    """Everything about a tensor that a check or a kernel's choice can depend on."""
    if tensor is None:
        return None
    if type(tensor) is QuantizedTensor:
        k = tensor._packed_k  # `shape` is slow to build
        meaning = tensor.format, k, tensor.dtype, tensor.group_size, tensor.block_rows
        parts = meaning, signature(tensor.values), signature(tensor.scales)
        return (*parts, *map(signature, tensor.extras)) if tensor.extras else parts
    try:
        misalignment = tensor.data_ptr() % VECTOR_BYTES
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, misalignment
    except RuntimeError:
        return tensor.layout  # sparse or nested: it matches no plan, so the checks will name it


def operand(tensor: AnyTensor, roles: str, quantization: Quantization | None = None) -> Operand:
    """`roles` names each of its dimensions `g`roup, `r`ow or `c`ol; the others have size 1."""
    if isinstance(tensor, QuantizedTensor):
        format, size = FORMATS[tensor.format], tensor.group_size
        scales, *extras = (
            operand(_as_columns(stored) if part.is_by_column else stored, roles)
            for part, stored in zip(format.parts[1:], tensor.parts[1:], strict=False)
        )
        described = scales, tensor.scales.dtype, tuple(extras), format.label(size)
        return operand(tensor.values, roles, Quantization(format.name, size, *described))
    pick = _picker(roles)
    sizes, strides = pick((*tensor.shape, 1)), pick((*tensor.stride(), 0))
    return Operand.of(sizes, strides, tensor.data_ptr(), tensor.element_size(), quantization)


def _as_columns(part: Tensor) -> Tensor:
    """A lone column would otherwise count as rows that are contiguous and ill aligned."""
    return part.expand(*part.shape[:-1], 2) if part.shape[-1] == 1 else part


@functools.cache
def _picker(roles: str) -> Callable[[tuple[int, ...]], tuple[int, int, int]]:
    """Takes the group's, the row's and the column's item, or else the last."""
    return operator.itemgetter(roles.find("g"), roles.find("r"), roles.find("c"))


def result_operand(out: Tensor | None, shape: tuple[int, int, int], itemsize: int) -> Operand:
    """The caller's `out`, or the contiguous `[group, row, col]` tensor that will be allocated."""
    if out is None:
        return Operand.contiguous(*shape, itemsize)
    require_distinct_elements(out)
    return operand(out, "grc"[-out.dim() :])
