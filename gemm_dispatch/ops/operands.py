"""Reads tensors' metadata: quickly for the plan cache's key, and fully for a `Problem`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor

from gemm_dispatch.ops.checks import AnyTensor, require_distinct_elements
from gemm_dispatch.problem import VECTOR_BYTES, Operand, Quantization
from gemm_dispatch.quant.tensor import QuantizedTensor


def signature(tensor: AnyTensor | None) -> Hashable:
    """Everything about a tensor that a check or a kernel's choice can depend on."""
    if tensor is None:
        return None
    if type(tensor) is QuantizedTensor:
        meaning = tensor.format, tensor._packed_k, tensor.dtype  # `shape` is slow to build
        blocking = tensor.group_size, tensor.block_rows
        return meaning, blocking, signature(tensor.values), signature(tensor.scales)
    try:
        misalignment = tensor.data_ptr() % VECTOR_BYTES
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, misalignment
    except RuntimeError:
        return tensor.layout  # sparse or nested: it matches no plan, so the checks will name it


def operand(tensor: AnyTensor, roles: str) -> Operand:
    """`roles` names each of its dimensions `g`roup, `r`ow or `c`ol; the others have size 1."""
    if isinstance(tensor, QuantizedTensor):
        scales = operand(tensor.scales, roles)
        quantization = Quantization(tensor.format, tensor.group_size, scales, tensor.scales.dtype)
        return replace(operand(tensor.values, roles), quantization=quantization)
    dims = dict(zip(roles, zip(tensor.shape, tensor.stride(), strict=True), strict=True))
    sizes, strides = zip(*(dims.get(role, (1, 0)) for role in "grc"), strict=True)
    return Operand.of(sizes, strides, tensor.data_ptr(), tensor.element_size())


def result_operand(out: Tensor | None, shape: tuple[int, int, int], itemsize: int) -> Operand:
    """The caller's `out`, or the contiguous `[group, row, col]` tensor that will be allocated."""
    if out is None:
        return Operand.contiguous(*shape, itemsize)
    require_distinct_elements(out)
    return operand(out, "grc"[-out.dim() :])
