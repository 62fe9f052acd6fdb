"""`group_gemm`: rows sorted by expert, each multiplied by its expert's weights."""

from __future__ import annotations

from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.dispatch.plans import cached_plan
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.ops import arrays, checks, experts
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.counts import CountsLike, as_counts
from gemm_dispatch.ops.new_sizes import first_plan, resized_plan
from gemm_dispatch.ops.operands import signature
from gemm_dispatch.ops.registration import is_plain_call
from gemm_dispatch.problem import Problem
from gemm_dispatch.quant.tensor import QuantizedTensor


def group_gemm(
    x: Tensor | QuantizedTensor,
    weights: Tensor | QuantizedTensor,
    expert_counts: CountsLike | None = None,
    output_dim: int | None = None,
    *,
    offsets: CountsLike | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Computes `x_e @ weights[e].T + bias[e]` for each expert's rows `x_e`.

    Args:
        x: `[T, K]`: expert 0's rows, then expert 1's, with no padding. It may come from
            `quantize_activations`, in the weights' format.
        weights: `[E, N, K]`, with any strides, or quantised.
        expert_counts: `[E]` rows per expert: int32 or int64, on the device or the CPU, or a list.
        output_dim: must equal N, if given.
        offsets: `[E]` cumulative ends, instead of `expert_counts`.
        bias: `[E, N]`.
        out: `[T, N]`, to write and return.
        backend: the backend to force.

    Returns:
        `[T, N]`. Rows past the last expert's are zero.
    """
    counts, cumulative = as_counts(expert_counts, offsets)
    if is_plain_call(x, weights, counts, bias, out):
        return _run(x, weights, counts, cumulative, output_dim, bias, backend, out)
    experts.require_types(x, weights, counts, cumulative, bias, out, output_dim=output_dim)
    checks.require_backend_name(backend)
    return _OPS(x, weights, counts, cumulative, output_dim, bias, backend, out=out)


def group_gemm_problem(
    x: AnyTensor,
    weights: AnyTensor,
    expert_counts: CountsLike | None = None,
    output_dim: int | None = None,
    *,
    offsets: CountsLike | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Problem:
    """The problem that `group_gemm` solves for these arguments."""
    counts, cumulative = as_counts(expert_counts, offsets)
    return _problem(x, weights, counts, cumulative, output_dim, bias, out)


def _result_shape(
    x: AnyTensor,
    weights: AnyTensor,
    counts: Tensor,
    cumulative: bool,
    output_dim: int | None,
    bias: Tensor | None,
    backend: str | None,
    out: Tensor | None,
) -> tuple[int, int]:
    rows, n = experts.result_shape(x, weights, counts, cumulative, bias, out, "T")
    if output_dim is not None and output_dim != n:
        raise ValueError(f"output_dim must equal weights' N = {n}, got {output_dim!r}")
    return rows, n


def _problem(
    x: AnyTensor,
    weights: AnyTensor,
    counts: Tensor,
    cumulative: bool,
    output_dim: int | None,
    bias: Tensor | None,
    out: Tensor | None,
) -> Problem:
    experts.require_types(x, weights, counts, cumulative, bias, out, output_dim=output_dim)
    rows, _ = _result_shape(x, weights, counts, cumulative, output_dim, bias, None, out)
    return experts.problem(x, weights, counts, cumulative, bias, out, rows)


def _run(
    x: AnyTensor,
    weights: AnyTensor,
    counts: Tensor,
    cumulative: bool,
    output_dim: int | None,
    bias: Tensor | None,
    backend: str | None,
    out: Tensor | None,
) -> Tensor:
    backend = forced_backend(backend)
    key = (
        (signature(x), signature(out)),
        (
            "group_gemm",
            signature(weights),
            signature(counts),
            signature(bias),
            cumulative,
            output_dim,
            type(output_dim) is int,  # 8.0 equals 8
            backend,
            settings.is_batch_invariant(),
        ),
    )
    if (plan := cached_plan(key) or resized_plan(key, out, backend)) is None:
        checks.require_backend_name(backend)
        problem = _problem(x, weights, counts, cumulative, output_dim, bias, out)
        out_shape = problem.rows, problem.n
        if x.device.type == "meta":
            return arrays.new_result(x, out_shape) if out is None else out
        plan = first_plan(key, problem, out_shape, backend)
    return experts.launch(plan, x, weights, counts, cumulative, bias, out)


_OPS = experts.GroupedOps(
    "group_gemm",
    "Array x, Array weights, Tensor counts, bool cumulative, SymInt? output_dim, "
    "Tensor? bias, str? backend",
    _run,
    _result_shape,
)
