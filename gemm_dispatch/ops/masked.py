"""`masked_group_gemm`: each expert has a buffer of rows, and only the first few are valid."""

from __future__ import annotations

from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.dispatch.plans import cached_plan, make_plan
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.ops import arrays, checks, experts
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.counts import CountsLike, as_counts
from gemm_dispatch.ops.operands import signature
from gemm_dispatch.ops.registration import is_plain_call
from gemm_dispatch.problem import Problem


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
    counts = counts_tensor(expert_counts)
    if is_plain_call(x, weights, counts, bias, out):
        return _run(x, weights, counts, expected_rows, bias, backend, out)
    experts.require_types(x, weights, counts, False, bias, out, expected_rows=expected_rows)
    checks.require_backend_name(backend)
    return _OPS(x, weights, counts, expected_rows, bias, backend, out=out)


def masked_group_gemm_problem(
    x: AnyTensor,
    weights: AnyTensor,
    expert_counts: CountsLike,
    *,
    expected_rows: int | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Problem:
    counts = counts_tensor(expert_counts)
    experts.require_types(x, weights, counts, False, bias, out, expected_rows=expected_rows)
    buffers, capacity, _ = _result_shape(x, weights, counts, None, bias, None, out)
    if expected_rows is None:
        expected_rows = buffers * capacity // 4
    if expected_rows < 0:
        raise ValueError(f"expected_rows must not be negative, got {expected_rows}")
    rows = min(max(int(expected_rows), 1), buffers * capacity)
    return experts.problem(x, weights, counts, False, bias, out, rows)


def counts_tensor(expert_counts: CountsLike) -> Tensor:
    if expert_counts is None:
        raise TypeError("expert_counts must be a tensor or a list of ints, got None")
    return as_counts(expert_counts, None)[0]


def _result_shape(
    x: AnyTensor,
    weights: AnyTensor,
    counts: Tensor,
    expected_rows: int | None,
    bias: Tensor | None,
    backend: str | None,
    out: Tensor | None,
) -> tuple[int, ...]:
    return experts.result_shape(x, weights, counts, False, bias, out, "EM")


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
    options = expected_rows, type(expected_rows) is int, backend, settings.is_batch_invariant()
    key = ("masked", *tensors, *options)
    if (plan := cached_plan(key)) is None:
        checks.require_backend_name(backend)
        problem = masked_group_gemm_problem(
            x, weights, counts, expected_rows=expected_rows, bias=bias, out=out
        )
        out_shape = (*x.shape[:2], problem.n)
        if x.device.type == "meta":
            return arrays.new_result(x, out_shape) if out is None else out
        plan = make_plan(key, problem, out_shape, backend)
    return experts.launch(plan, x, weights, counts, False, bias, out)


_OPS = experts.GroupedOps(
    "masked_group_gemm",
    "Array x, Array weights, Tensor counts, SymInt? expected_rows, Tensor? bias, str? backend",
    _run,
    _result_shape,
)
