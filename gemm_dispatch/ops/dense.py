"""`batched_gemm`, `gemm` and FBGEMM's permuted GEMM: three spellings of one problem."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.dispatch.plans import cached_plan, make_plan
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.ops import checks
from gemm_dispatch.ops.operands import operand, result_operand, signature
from gemm_dispatch.ops.registration import RegisteredOp, is_plain_call
from gemm_dispatch.problem import Device, Problem


def batched_gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Computes `a[B, M, K] @ b[B, K, N] + bias[B, N]`, for any strides."""
    return _call(a, b, bias, True, backend, out)


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Computes `a[M, K] @ b[K, N] + bias[N]`, for any strides."""
    return _call(a, b, bias, False, backend, out)


def permute102_baddbmm_permute102(
    bias: Tensor, a: Tensor, b: Tensor, *, backend: str | None = None
) -> Tensor:
    """Computes `a[M, B, K] @ b[B, K, N] + bias[B, N]` for each B, as a contiguous `[M, B, N]`."""
    out = _permuted_result(bias, a, b)
    _call(a.transpose(0, 1), b, bias, True, backend, out.transpose(0, 1))
    return out


def permute102_problem(bias: Tensor, a: Tensor, b: Tensor) -> Problem:
    return _problem(a.transpose(0, 1), b, bias, True, _permuted_result(bias, a, b).transpose(0, 1))


def batched_gemm_problem(
    a: Tensor, b: Tensor, *, bias: Tensor | None = None, out: Tensor | None = None
) -> Problem:
    return _problem(a, b, bias, True, out)


def gemm_problem(
    a: Tensor, b: Tensor, *, bias: Tensor | None = None, out: Tensor | None = None
) -> Problem:
    return _problem(a, b, bias, False, out)


def _permuted_result(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if type(a) is not Tensor or type(b) is not Tensor or bias is None:
        checks.require_tensors({"bias": bias, "a": a, "b": b}, {})
    checks.require_rank("a", a, "MBK")
    checks.require_rank("b", b, "BKN")
    return a.new_empty((a.shape[0], a.shape[1], b.shape[2]))


def _call(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    batched: bool,
    backend: str | None,
    out: Tensor | None,
) -> Tensor:
    if is_plain_call(a, b, bias, out):
        return _run(a, b, bias, batched, backend, out)
    checks.require_tensors({"a": a, "b": b}, {"bias": bias, "out": out})
    checks.require_backend_name(backend)
    return _OP(a, b, bias, batched, backend, out=out)


def _result_shape(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    batched: bool,
    backend: str | None,
    out: Tensor | None,
) -> tuple[int, ...]:
    lead = "B" if batched else ""
    checks.require_rank("a", a, lead + "MK")
    checks.require_rank("b", b, lead + "KN")
    (*batch, m, k), n = a.shape, b.shape[-1]
    checks.require_shape("b", b, lead + "KN", (*batch, k, n))
    checks.require_shape("bias", bias, lead + "N", (*batch, n))
    checks.require_shape("out", out, lead + "MN", (*batch, m, n))
    checks.require_alike("a", a, b=b, bias=bias, out=out)
    return (*batch, m, n)


def _problem(
    a: Tensor, b: Tensor, bias: Tensor | None, batched: bool, out: Tensor | None
) -> Problem:
    checks.require_tensors({"a": a, "b": b}, {"bias": bias, "out": out})
    *batch, m, n = _result_shape(a, b, bias, batched, None, out)
    checks.require_small_sizes(a=a, b=b)
    groups, lead = (batch[0], "g") if batched else (1, "")
    return Problem(
        Device.of(a.device),
        a.dtype,
        groups=groups,
        rows=m,
        n=n,
        k=a.shape[-1],
        x=operand(a, lead + "rc"),
        w=operand(b, lead + "cr"),
        out=result_operand(out, (groups, m, n), a.element_size()),
        bias=None if bias is None else operand(bias, lead + "c"),
        batch_invariant=settings.is_batch_invariant(),
    )


def _run(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    batched: bool,
    backend: str | None,
    out: Tensor | None,
) -> Tensor:
    backend = forced_backend(backend)
    tensors = signature(a), signature(b), signature(bias), signature(out)
    key = ("matmul", tensors, batched, backend, settings.is_batch_invariant())
    if (plan := cached_plan(key)) is None:
        checks.require_backend_name(backend)
        problem = _problem(a, b, bias, batched, out)
        out_shape = (*a.shape[:-1], problem.n)
        if a.is_meta:
            return a.new_empty(out_shape) if out is None else out
        plan = make_plan(key, problem, out_shape, backend)

    if out is None:
        out = plan.new_result()
    else:
        checks.require_no_overlap(out, a=a, b=b, bias=bias)
        torch.autograd.graph.increment_version(out)
    plan.kernel(a, b, bias, None, out)
    return out


_OP = RegisteredOp(
    "matmul", "Tensor a, Tensor b, Tensor? bias, bool batched, str? backend", _run, _result_shape
)
