"""`masked_group_gemm`: each expert has a buffer of rows, and only the first few are valid."""

from __future__ import annotations

from numbers import Integral

import torch
from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.dispatch.plans import cached_plan, make_plan
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.ops import arrays, checks
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.counts import CountsLike, as_counts, describe_counts, require_counts_type
from gemm_dispatch.ops.operands import operand, result_operand, signature
from gemm_dispatch.ops.registration import is_plain_call, plain_and_quantized_ops
from gemm_dispatch.problem import Device, Problem


def masked_group_gemm(
    x: AnyTensor,
    weights: AnyTensor,
    expert_counts: CountsLike,
    *,
    expected_rows: int | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Computes `x[e, :count] @ weights[e].T + bias[e]` for each expert and its count.

    Args:
        x: `[E, M, K]`. The rows past an expert's count may hold anything. It may come from
            `quantize_activations`, in the weights' format.
        weights: `[E, N, K]`, with any strides, or quantised.
        expert_counts: `[E]` valid rows: int32 or int64, on the device or the CPU, or a list.
        expected_rows: about how many rows are valid in all. It only steers the choice of kernel.
        bias: `[E, N]`.
        out: `[E, M, N]`, to write and return.
        backend: the backend to force.

    Returns:
        `[E, M, N]`. The rows past an expert's count may hold anything.
    """
    counts = _as_tensor(expert_counts)
    if x is not None and weights is not None and is_plain_call(x, weights, counts, bias, out):
        return _run(x, weights, counts, expected_rows, bias, backend, out)
    _require_types(x, weights, counts, expected_rows, bias, out)
    checks.require_backend_name(backend)
    op = _QUANTIZED_OP if arrays.any_quantized(x, weights) else _PLAIN_OP
    return op(x, weights, counts, expected_rows, bias, backend, out=out)


def masked_group_gemm_problem(
    x: AnyTensor,
    weights: AnyTensor,
    expert_counts: CountsLike,
    *,
    expected_rows: int | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Problem:
    counts = _as_tensor(expert_counts)
    _require_types(x, weights, counts, expected_rows, bias, out)
    shape = experts, capacity, n = _result_shape(x, weights, counts, None, bias, None, out)
    checks.require_well_formed(x=x, weights=weights)
    checks.require_small_sizes(x=x, weights=weights)
    if expected_rows is None:
        expected_rows = experts * capacity // 4
    if expected_rows < 0:
        raise ValueError(f"expected_rows must not be negative, got {expected_rows}")
    return Problem(
        Device.of(x.device),
        x.dtype,
        groups=experts,
        rows=min(max(int(expected_rows), 1), experts * capacity),
        n=n,
        k=x.shape[2],
        x=arrays.x_operand(x, weights),
        w=operand(weights, "grc"),
        out=result_operand(out, shape, x.dtype.itemsize),
        bias=None if bias is None else operand(bias, "gc"),
        counts=describe_counts(counts, capacity=capacity),
        batch_invariant=settings.is_batch_invariant(),
    )


def _as_tensor(expert_counts: CountsLike) -> Tensor:
    if expert_counts is None:
        raise TypeError("expert_counts must be a tensor or a list of ints, got None")
    return as_counts(expert_counts, None)[0]


def _require_types(
    x: object, weights: object, counts: object, expected_rows: object, bias: object, out: object
) -> None:
    required = {"x": x, "weights": weights, "expert_counts": counts}
    checks.require_tensors(required, {"bias": bias, "out": out}, ("x", "weights"))
    if expected_rows is not None and not isinstance(expected_rows, (int, torch.SymInt, Integral)):
        raise TypeError(f"expected_rows must be an int, got {type(expected_rows).__name__}")


def _result_shape(
    x: AnyTensor,
    weights: AnyTensor,
    counts: Tensor,
    expected_rows: int | None,
    bias: Tensor | None,
    backend: str | None,
    out: Tensor | None,
) -> tuple[int, int, int]:
    arrays.require_pair("x", x, "weights", weights)
    checks.require_rank("x", x, "EMK")
    checks.require_rank("weights", weights, "ENK")
    (experts, capacity, k), n = x.shape, weights.shape[1]
    checks.require_shape("weights", weights, "ENK", (experts, n, k))
    checks.require_shape("expert_counts", counts, "E", (experts,))
    checks.require_shape("bias", bias, "EN", (experts, n))
    checks.require_shape("out", out, "EMN", (experts, capacity, n))
    checks.require_alike("x", x, weights=weights, bias=bias, out=out)
    require_counts_type(counts, False, x.device)
    return experts, capacity, n


def _require_counts_fit(counts: Tensor, capacity: int) -> None:
    """Reads the values, so it synchronises if they are on a GPU."""
    for expert, count in enumerate(counts.tolist()):
        if not 0 <= count <= capacity:
            raise ValueError(
                f"expert_counts must be from 0 to x's M = {capacity}, "
                f"got {count} for expert {expert}"
            )


def _run(
    x: AnyTensor,
    weights: AnyTensor,
    counts: Tensor,
    expected_rows: int | None,
    bias: Tensor | None,
    backend: str | None,
    out: Tensor | None,
) -> Tensor:
    backend = forced_backend(backend)
    tensors = map(signature, (x, weights, counts, bias, out))
    key = ("masked", *tensors, expected_rows, backend, settings.is_batch_invariant())
    try:
        plan = cached_plan(key)
    except TypeError:  # an unhashable argument, which the checks will name
        plan = None
    if plan is None:
        checks.require_backend_name(backend)
        problem = masked_group_gemm_problem(
            x, weights, counts, expected_rows=expected_rows, bias=bias, out=out
        )
        out_shape = (*x.shape[:2], problem.n)
        if x.device.type == "meta":
            return arrays.new_result(x, out_shape) if out is None else out
        plan = make_plan(key, problem, out_shape, backend)

    if out is None:
        out = arrays.new_result(x, plan.out_shape)
    else:
        checks.require_no_overlap(out, x=x, weights=weights, bias=bias, expert_counts=counts)
        torch.autograd.graph.increment_version(out)

    if counts.is_cpu:
        _require_counts_fit(counts, x.shape[1])
        counts = counts.long().contiguous()
    elif settings.checks_device_counts() and not torch.cuda.is_current_stream_capturing():
        _require_counts_fit(counts, x.shape[1])
    plan.kernel(*arrays.kernel_operands(x, weights), bias, counts, out)
    return out


_PLAIN_OP, _QUANTIZED_OP = plain_and_quantized_ops(
    "masked_group_gemm",
    "Array x, Array weights, Tensor counts, SymInt? expected_rows, Tensor? bias, str? backend",
    _run,
    _result_shape,
)
