"""What the grouped GEMMs share. Their `x` is `[T, K]` when ragged, and `[E, M, K]` when masked."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.dispatch.plans import Plan
from gemm_dispatch.ops import arrays, checks
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.counts import (
    counts_name,
    describe_counts,
    require_counts_fit,
    require_counts_type,
)
from gemm_dispatch.ops.operands import operand, result_operand
from gemm_dispatch.ops.registration import plain_and_quantized_ops
from gemm_dispatch.problem import Device, Problem
from gemm_dispatch.quant.tensor import QuantizedTensor


class GroupedOps:
    """A grouped GEMM's registered ops, which take `x`, `weights` and the counts first."""

    def __init__(self, name: str, *definition: Any) -> None:
        self._on_device = plain_and_quantized_ops(name, *definition)
        self._from_host = plain_and_quantized_ops(f"{name}_from_host", *definition, reads_host=True)

    def __call__(
        self, x: AnyTensor, weights: AnyTensor, counts: Tensor, *others: Any, out: Tensor | None
    ) -> Tensor:
        plain, quantized = self._on_device if counts.device == x.device else self._from_host
        op = quantized if arrays.any_quantized(x, weights) else plain
        return op(x, weights, counts, *others, out=out)


def require_types(
    x: object,
    weights: object,
    counts: object,
    cumulative: bool,
    bias: object,
    out: object,
    **sizes: object,
) -> None:
    required = {"x": x, "weights": weights, counts_name(cumulative): counts}
    checks.require_tensors(required, {"bias": bias, "out": out}, ("x", "weights"))
    checks.require_size_types(**sizes)


def result_shape(
    x: AnyTensor,
    weights: AnyTensor,
    counts: Tensor,
    cumulative: bool,
    bias: Tensor | None,
    out: Tensor | None,
    lead: str,
) -> tuple[int, ...]:
    """`lead` names the dimensions of `x` before K."""
    arrays.require_pair("x", x, "weights", weights)
    checks.require_rank("x", x, lead + "K")
    checks.require_rank("weights", weights, "ENK")
    (*rows, k), n = x.shape, weights.shape[1]
    experts = (x if "E" in lead else weights).shape[0]
    checks.require_shape("weights", weights, "ENK", (experts, n, k))
    checks.require_shape(counts_name(cumulative), counts, "E", (experts,))
    checks.require_shape("bias", bias, "EN", (experts, n))
    checks.require_shape("out", out, lead + "N", (*rows, n))
    checks.require_alike("x", x, weights=weights, bias=bias, out=out)
    require_counts_type(counts, cumulative, x.device)
    return (*rows, n)


def problem(
    x: AnyTensor,
    weights: AnyTensor,
    counts: Tensor,
    cumulative: bool,
    bias: Tensor | None,
    out: Tensor | None,
    rows: int,
) -> Problem:
    """For arguments whose shapes fit, and `rows` in all."""
    checks.require_well_formed(x=x, weights=weights)
    checks.require_small_sizes(x=x, weights=weights)
    (experts, n, k), stored_rows, is_masked = weights.shape, x.shape[-2], len(x.shape) == 3
    return Problem(
        Device.of(x.device),
        x.dtype,
        groups=experts,
        rows=rows,
        n=n,
        k=k,
        x=arrays.x_operand(x, weights),
        w=operand(weights, "grc"),
        out=result_operand(out, (experts if is_masked else 1, stored_rows, n), x.dtype.itemsize),
        bias=None if bias is None else operand(bias, "gc"),
        counts=describe_counts(counts, cumulative, stored_rows if is_masked else None),
        batch_invariant=settings.is_batch_invariant(),
    )


def launch(
    plan: Plan,
    x: AnyTensor,
    weights: AnyTensor,
    counts: Tensor,
    cumulative: bool,
    bias: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    if out is None:
        out = plan.new_result()
    else:
        routing = {counts_name(cumulative): counts}
        checks.require_no_overlap(out, x=x, weights=weights, bias=bias, **routing)
        torch.autograd.graph.increment_version(out)

    if counts.is_cpu:
        require_counts_fit(counts, cumulative, x.shape)
        counts = counts.long().contiguous()
    elif settings.checks_device_counts() and not torch.cuda.is_current_stream_capturing():
        require_counts_fit(counts, cumulative, x.shape)
    if type(weights) is QuantizedTensor:
        plan.kernel(*arrays.kernel_operands(x, weights, counts), bias, counts, out)
    else:
        plan.kernel(x, weights, bias, counts, out)
    return out
