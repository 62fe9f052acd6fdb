"""Operands that may be quantised: which pairs multiply, and the form that kernels take them in."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.backends.steps.quantize import device_counts, quantize_rows
from gemm_dispatch.formats import FORMATS, activation_format, quantized_rows
from gemm_dispatch.ops.checks import AnyTensor, require_quantizable
from gemm_dispatch.ops.operands import operand
from gemm_dispatch.problem import Array, Operand, Scaled
from gemm_dispatch.quant.tensor import QuantizedTensor


def any_quantized(*arrays: object) -> bool:
    return any(isinstance(array, QuantizedTensor) for array in arrays)


def require_weights(x_name: str, x: AnyTensor, w_name: str, w: AnyTensor) -> None:
    """`w` is weights that multiply plain activations of the dtype of `x`."""
    if isinstance(w, QuantizedTensor):
        require_quantizable(x_name, x)
        if w.block_rows != FORMATS[w.format].block_rows:
            raise TypeError(
                f"{w_name} must come from quantize or from_checkpoint, got {w.format} activations"
            )


def require_pair(x_name: str, x: AnyTensor, w_name: str, w: AnyTensor) -> None:
    """`x` is activations and `w` weights, in formats that multiply."""
    require_weights(x_name, x, w_name, w)
    if not isinstance(x, QuantizedTensor):
        return
    if x.block_rows != 1 or not FORMATS[x.format].holds_activations:
        raise TypeError(
            f"{x_name} must be a tensor or come from quantize_activations, got {x.format} weights"
        )
    if not isinstance(w, QuantizedTensor) or activation_format(w.format) != x.format:
        came = w.format if isinstance(w, QuantizedTensor) else f"a plain {w.dtype} tensor"
        raise TypeError(f"{w_name} must take {x_name}'s format {x.format}, got {came}")


def x_operand(x: AnyTensor, w: AnyTensor) -> Operand:
    """How `[rows, K]` or `[groups, rows, K]` activations lie when a kernel gets them."""
    if format := _format_to_quantize_to(x, w):
        *groups, rows, k = x.shape
        return quantized_rows(format, rows, k, *groups)
    return operand(x, "grc"[-len(x.shape) :])


def kernel_operands(
    x: AnyTensor, w: AnyTensor, counts: Tensor | None = None
) -> tuple[Array, Array]:
    """Those activations and their weights, the first quantised if the second needs that."""
    if (format := _format_to_quantize_to(x, w)) and isinstance(x, Tensor):
        if counts is None or x.dim() == 2:
            return quantize_rows(x, format), as_array(w)
        return quantize_rows(x.flatten(0, 1), format, device_counts(counts, x)), as_array(w)
    return as_array(x), as_array(w)


def as_array(tensor: AnyTensor) -> Array:
    if type(tensor) is QuantizedTensor:
        return Scaled(tensor.values, tensor.scales, tensor.extras)
    return tensor


def new_result(x: AnyTensor, shape: tuple[int, ...]) -> Tensor:
    """With the device of `x`, and the dtype that it has or stands for."""
    if type(x) is QuantizedTensor:
        return torch.empty(shape, dtype=x.dtype, device=x.device)
    return x.new_empty(shape)


def _format_to_quantize_to(x: AnyTensor, w: AnyTensor) -> str | None:
    if isinstance(x, QuantizedTensor) or not isinstance(w, QuantizedTensor):
        return None
    return activation_format(w.format)
