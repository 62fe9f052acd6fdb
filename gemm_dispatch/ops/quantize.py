"""`quantize_activations`: once, for several GEMMs that share their input."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from gemm_dispatch.backends.steps.quantize import empty_rows, quantize_rows
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.formats.format import one_of
from gemm_dispatch.ops import checks
from gemm_dispatch.ops.registration import LIBRARY, InferenceOnly, define_op, is_plain_call
from gemm_dispatch.quant.tensor import QuantizedTensor


def quantize_activations(x: Tensor, format: str) -> QuantizedTensor:
    """Quantises `x[..., K]` as the ops do, for `group_gemm` or `linear` to take as `x`.

    Args:
        x: fp16, bf16 or fp32, with any strides. The GEMM's result gets this dtype.
        format: `fp8_block` or `fp8_block_ue8m0`, with a scale for each 128 of a row; or `fp8` or
            `int8`, with one for each row.
    """
    checks.require_tensors({"x": x}, {})
    checks.require_quantizable("x", x)
    checks.require_last_dimension("x", x)
    if (
        not isinstance(format, str)
        or format not in FORMATS
        or not FORMATS[format].holds_activations
    ):
        names = [name for name, each in FORMATS.items() if each.holds_activations]
        raise ValueError(f"format must be {one_of(names)}, got {format!r}")
    values, scales = _run(x, format) if is_plain_call(x) and not x.is_meta else _OP(x, format)
    return QuantizedTensor(
        format, values, scales, x.shape, x.dtype, FORMATS[format].group_sizes[0], 1
    )


def _run(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    *lead, k = x.shape
    rows = x if len(lead) == 1 else x.reshape(math.prod(lead), k)
    checks.require_small_sizes(x=rows)
    values, scales, _ = quantize_rows(rows, format)
    assert scales is not None
    if rows is x:
        return values, scales
    return values.view(x.shape), scales.view(*lead, scales.shape[1])


def _blank_result(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    return empty_rows(x, format, x.shape)


class _InferenceOnlyScales(InferenceOnly):
    """The scales alone lead back to `x`, since integer values cannot."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        values, scales = InferenceOnly.forward(ctx, *args)
        ctx.mark_non_differentiable(values)
        return values, scales

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return InferenceOnly.backward(ctx, grads[1])


_OP = define_op(
    "quantize_activations(Tensor x, str format) -> (Tensor, Tensor)", _run, _blank_result
)
LIBRARY.impl(
    "quantize_activations",
    lambda *args: _InferenceOnlyScales.apply(_OP, *args),  # type: ignore[no-untyped-call, unused-ignore]
    "Autograd",
)
