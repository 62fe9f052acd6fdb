"""`int_matmul` and `int_scaled_matmul`: torchao's two functions, as `int8` GEMMs."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch.dispatch.plans import cached_plan, make_plan
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.ops import checks
from gemm_dispatch.ops.operands import operand, result_operand, signature
from gemm_dispatch.ops.registration import ReturningOp, is_plain_call
from gemm_dispatch.problem import Device, Operand, Problem, Quantization, Scaled


def int_matmul(a: Tensor, b: Tensor, *, backend: str | None = None) -> Tensor:
    """Computes int8 `a[M, K] @ b[K, N]` in int32, exactly, for any sizes and strides.

    A sum can only overflow past K = 131071, and then it wraps around.
    """
    return _call(a, b, None, None, backend)


def int_scaled_matmul(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    col_scales: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Computes `int_matmul(a, b) * scales * col_scales` in fp32, and rounds once.

    Args:
        a: int8 `[M, K]`.
        b: int8 `[K, N]`.
        scales: `[M, 1]`, that expanded to `[M, N]`, `[M]`, or one element: fp16, bf16 or fp32.
        col_scales: `[N]`, `[1, N]` or one element, in any of those dtypes.
        backend: the backend to force.

    Returns:
        `[M, N]`, in the dtype of `scales`.
    """
    if scales is None:
        checks.require_tensors({"scales": scales}, {})
    return _call(a, b, scales, col_scales, backend)


def int_matmul_problem(a: Tensor, b: Tensor) -> Problem:
    return _problem(a, b, None, None)


def int_scaled_matmul_problem(
    a: Tensor, b: Tensor, scales: Tensor, col_scales: Tensor | None = None
) -> Problem:
    checks.require_tensors({"scales": scales}, {})
    return _problem(a, b, scales, col_scales)


def _call(
    a: Tensor, b: Tensor, scales: Tensor | None, col_scales: Tensor | None, backend: str | None
) -> Tensor:
    checks.require_backend_name(backend)
    if is_plain_call(a, b, scales, col_scales):
        return _run(a, b, scales, col_scales, backend)
    _require_types(a, b, scales, col_scales)
    return _OP(a, b, scales, col_scales, backend)


def _require_types(a: object, b: object, scales: object, col_scales: object) -> None:
    checks.require_tensors({"a": a, "b": b}, {"scales": scales, "col_scales": col_scales})


def _require_fit(a: Tensor, b: Tensor, scales: Tensor | None, col_scales: Tensor | None) -> None:
    checks.require_rank("a", a, "MK")
    checks.require_rank("b", b, "KN")
    (m, k), n = a.shape, b.shape[1]
    checks.require_shape("b", b, "KN", (k, n))
    for name, matrix in (("a", a), ("b", b)):
        if matrix.dtype != torch.int8:
            raise TypeError(f"{name} must have dtype int8, got {matrix.dtype}")
    checks.require_same_device("a", a, b=b, scales=scales, col_scales=col_scales)
    if scales is not None:
        checks.require_quantizable("scales", scales)
        is_expanded = scales.dim() == 2 and scales.stride(1) == 0 and scales.shape == (m, n)
        if not (is_expanded or _is_one_of(scales, (m, 1), (m,))):
            raise ValueError(
                f"scales must have shape [M, 1] = {[m, 1]} or [M], or one element, "
                f"got {list(scales.shape)}"
            )
    if col_scales is not None:
        checks.require_quantizable("col_scales", col_scales)
        if not _is_one_of(col_scales, (1, n), (n,)):
            raise ValueError(
                f"col_scales must have shape [N] = {[n]} or [1, N], or one element, "
                f"got {list(col_scales.shape)}"
            )


def _is_one_of(scales: Tensor, matrix: tuple[int, int], vector: tuple[int]) -> bool:
    shape = matrix if scales.dim() == 2 else vector
    return tuple(scales.shape) == shape or (scales.dim() <= 2 and scales.numel() == 1)


def _result_dtype(scales: Tensor | None) -> torch.dtype:
    return torch.int32 if scales is None else scales.dtype


def _blank_result(
    a: Tensor, b: Tensor, scales: Tensor | None, col_scales: Tensor | None, backend: str | None
) -> Tensor:
    _require_fit(a, b, scales, col_scales)
    return a.new_empty((a.shape[0], b.shape[1]), dtype=_result_dtype(scales))


def _problem(a: Tensor, b: Tensor, scales: Tensor | None, col_scales: Tensor | None) -> Problem:
    _require_types(a, b, scales, col_scales)
    _require_fit(a, b, scales, col_scales)
    checks.require_small_sizes(a=a, b=b)
    (m, k), n, dtype = a.shape, b.shape[1], _result_dtype(scales)
    return Problem(
        Device.of(a.device),
        dtype,
        groups=1,
        rows=m,
        n=n,
        k=k,
        x=operand(a, "rc", _quantization(scales, m)),
        w=operand(b, "cr", _quantization(col_scales, n)),
        out=result_operand(None, (1, m, n), dtype.itemsize),
    )


def _quantization(scales: Tensor | None, count: int) -> Quantization:
    """Describes `_in_fp32(scales, count)`, which may lie wherever a float can."""
    size = torch.float32.itemsize
    column = Operand.of((1, count, 1), (0, 1, 1), size, size)
    return Quantization("int8", 0, None if scales is None else column)


def _in_fp32(scales: Tensor | None, count: int) -> Tensor | None:
    """`count` contiguous scales."""
    if scales is None:
        return None
    if scales.numel() != count:  # one for all, or expanded along the other dimension
        scales = (scales[:, :1] if scales.dim() == 2 else scales).expand(count, 1)
    return scales.float().contiguous()


def _run(
    a: Tensor, b: Tensor, scales: Tensor | None, col_scales: Tensor | None, backend: str | None
) -> Tensor:
    backend = forced_backend(backend)
    key = ("int_matmul", backend, *map(signature, (a, b, scales, col_scales)))
    if (plan := cached_plan(key)) is None:
        problem = _problem(a, b, scales, col_scales)
        if a.is_meta:
            return _blank_result(a, b, scales, col_scales, backend)
        plan = make_plan(key, problem, (problem.rows, problem.n), backend)
    out = plan.new_result()
    m, n = out.shape
    if m and n:
        x, w = Scaled(a, _in_fp32(scales, m)), Scaled(b, _in_fp32(col_scales, n))
        plan.kernel(x, w, None, None, out)
    return out


_OP = ReturningOp(
    "int_matmul",
    "Tensor a, Tensor b, Tensor? scales, Tensor? col_scales, str? backend",
    _run,
    _blank_result,
)
