"""`masked_moe`: the experts' networks on buffers of rows, of which only the first few are valid."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gemm_dispatch.activations import Activation, as_activation
from gemm_dispatch.backends.steps.masked import activate_masked
from gemm_dispatch.ops import arrays, checks
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.counts import CountsLike, require_counts_type
from gemm_dispatch.ops.layer import require_experts
from gemm_dispatch.ops.masked import counts_tensor, masked_group_gemm
from gemm_dispatch.ops.registration import RegisteredOp, is_plain_call


def masked_moe(
    hidden: AnyTensor,
    w13: AnyTensor,
    w2: AnyTensor,
    expert_counts: CountsLike,
    *,
    activation: str | Activation = "silu",
    expected_rows: int | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Computes `activation(x @ w13[e].T + w13_bias[e]) @ w2[e].T + w2_bias[e]` for valid rows.

    Args:
        hidden: `[E, M, H]`. The rows past an expert's count may hold anything. It may come from
            `quantize_activations`, in `w13`'s format.
        w13: as for `fused_moe`, like `w2`, `activation` and the biases.
        expert_counts: as for `masked_group_gemm`, like `expected_rows`.
        out: `[E, M, H]`, to write and return. It may be `hidden`.
        backend: the backend to force.

    Returns:
        `[E, M, H]`, with no routing weights. The rows past an expert's count may hold anything.
    """
    counts = counts_tensor(expert_counts)
    required = {"hidden": hidden, "w13": w13, "w2": w2, "expert_counts": counts}
    optional = {"w13_bias": w13_bias, "w2_bias": w2_bias, "out": out}
    checks.require_tensors(required, optional, ("hidden", "w13", "w2"))
    checks.require_size_types(expected_rows=expected_rows)
    checks.require_backend_name(backend)
    name = as_activation(activation).name
    arguments = hidden, w13, w2, counts, w13_bias, w2_bias, name, expected_rows, backend
    if is_plain_call(hidden, w13, w2, counts, w13_bias, w2_bias, out):
        return _run(*arguments, out)
    op = _ON_DEVICE if counts.device == hidden.device else _FROM_HOST
    return op(*arguments, out=out)


def _result_shape(*arguments: Any) -> tuple[int, ...]:
    hidden, w13, w2, counts, w13_bias, w2_bias, activation, _, _, out = arguments
    checks.require_rank("hidden", hidden, "EMH")
    require_experts(hidden, w13, w2, w13_bias, w2_bias, activation, out)
    shape = w2.shape[0], *hidden.shape[1:]
    checks.require_shape("hidden", hidden, "EMH", shape)
    checks.require_shape("out", out, "EMH", shape)
    checks.require_shape("expert_counts", counts, "E", shape[:1])
    require_counts_type(counts, False, hidden.device)
    return shape


def _run(*arguments: Any) -> Tensor:
    hidden, w13, w2, counts, w13_bias, w2_bias, activation, rows, backend, out = arguments
    shape = _result_shape(*arguments)
    if hidden.device.type == "meta":
        return arrays.new_result(hidden, shape) if out is None else out
    checks.require_well_formed(hidden=hidden, w13=w13, w2=w2)
    if out is not None:
        checks.require_distinct_elements(out)
        weights = {"w13": w13, "w2": w2, "w13_bias": w13_bias, "w2_bias": w2_bias}
        checks.require_no_overlap(
            out, "out", "hidden", hidden=hidden, expert_counts=counts, **weights
        )
    options = {"expected_rows": rows, "backend": backend}
    projected = masked_group_gemm(hidden, w13, counts, bias=w13_bias, **options)
    activated = activate_masked(projected, counts, as_activation(activation))
    del projected
    return masked_group_gemm(activated, w2, counts, bias=w2_bias, out=out, **options)


_ON_DEVICE, _FROM_HOST = (
    RegisteredOp(
        "masked_moe" + "_from_host" * reads_host,
        "Array hidden, Array w13, Array w2, Tensor counts, Tensor? w13_bias, Tensor? w2_bias, "
        "str activation, SymInt? expected_rows, str? backend",
        _run,
        _result_shape,
        reads_host=reads_host,
        in_place="hidden",
    )
    for reads_host in (False, True)
)
