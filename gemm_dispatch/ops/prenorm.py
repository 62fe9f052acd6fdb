"""`tf32_hc_prenorm_gemm`, the GEMM that comes before a hyper-connection's norm."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemm_dispatch.dispatch.plans import cached_plan, make_plan
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.ops import checks
from gemm_dispatch.ops.operands import operand, signature
from gemm_dispatch.ops.registration import ReturningOp, define_op, is_plain_call
from gemm_dispatch.prenorm_problem import PrenormProblem
from gemm_dispatch.problem import Device

_MOST_SPLITS = 1 << 15


def tf32_hc_prenorm_gemm(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    s: Tensor,
    num_splits: int | None = None,
    *,
    backend: str | None = None,
) -> None:
    """Writes `d[M, N] = a[M, K] @ b[N, K].T` in TF32, and `s[M]`, the sums of `a`'s squares.

    `a` is bf16, and the rest are fp32. With `num_splits=S`, `d[S, M, N]` and `s[S, M]` get partial
    sums, which add up to the results over their first dimension.
    """
    if is_plain_call(a, b, d, s):
        return _run(a, b, d, s, num_splits, backend)
    _check(a, b, d, s, num_splits, backend)
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in (a, b, d, s))
    if needs_grad or forward_ad._current_level >= 0:
        # The copies tie the results to the node that refuses to differentiate.
        both = _RETURNING(a, b, num_splits, backend)
        d.copy_(both[..., :-1])
        s.copy_(both[..., -1])
    else:
        _WRITING(a, b, d, s, num_splits, backend)


def prenorm_problem(
    a: Tensor, b: Tensor, d: Tensor, s: Tensor, num_splits: int | None = None
) -> PrenormProblem:
    _check(a, b, d, s, num_splits, None)
    checks.require_small_sizes(a=a, b=b)
    checks.require_distinct_elements(d, "d")
    checks.require_distinct_elements(s, "s")
    (m, k), lead = a.shape, "" if num_splits is None else "g"
    return PrenormProblem(
        Device.of(a.device),
        torch.float32,
        groups=num_splits or 1,
        rows=m,
        n=len(b),
        k=k,
        x=operand(a, "rc"),
        w=operand(b, "rc"),
        out=operand(d, lead + "rc"),
        squares=operand(s, lead + "r"),
    )


def _check(
    a: Tensor, b: Tensor, d: Tensor, s: Tensor, num_splits: int | None, backend: str | None
) -> None:
    checks.require_tensors({"a": a, "b": b, "d": d, "s": s}, {})
    checks.require_backend_name(backend)
    if num_splits is not None:
        if isinstance(num_splits, bool) or not isinstance(num_splits, int):
            raise TypeError(f"num_splits must be an int or None, got {type(num_splits).__name__}")
        if not 1 <= num_splits <= _MOST_SPLITS:
            raise ValueError(f"num_splits must be from 1 to {_MOST_SPLITS}, got {num_splits}")
    checks.require_rank("a", a, "MK")
    checks.require_rank("b", b, "NK")
    (m, k), n = a.shape, b.shape[0]
    names, sizes = ((), ()) if num_splits is None else (("num_splits",), (num_splits,))
    checks.require_shape("b", b, "NK", (n, k))
    checks.require_shape("d", d, (*names, "M", "N"), (*sizes, m, n))
    checks.require_shape("s", s, (*names, "M"), (*sizes, m))
    checks.require_dtype("a", a, (torch.bfloat16,))
    for name, tensor in (("b", b), ("d", d), ("s", s)):
        checks.require_dtype(name, tensor, (torch.float32,))
    checks.require_same_device("a", a, b=b, d=d, s=s)


def _run(
    a: Tensor, b: Tensor, d: Tensor, s: Tensor, num_splits: int | None, backend: str | None
) -> None:
    backend = forced_backend(backend)
    tensors = signature(a), signature(b), signature(d), signature(s)
    key = ("prenorm", *tensors, num_splits, type(num_splits) is int, backend)
    if (plan := cached_plan(key)) is None:
        checks.require_backend_name(backend)
        problem = prenorm_problem(a, b, d, s, num_splits)
        if a.is_meta:
            return
        plan = make_plan(key, problem, tuple(d.shape), backend)

    checks.require_no_overlap(d, "d", a=a, b=b, s=s)
    checks.require_no_overlap(s, "s", a=a, b=b)
    torch.autograd.graph.increment_version(d)
    torch.autograd.graph.increment_version(s)
    plan.kernel(a, b, d, s)


def _new_results(a: Tensor, b: Tensor, num_splits: int | None, backend: str | None) -> Tensor:
    """`d`, with `s` as one more column."""
    lead = () if num_splits is None else (num_splits,)
    return b.new_empty((*lead, a.shape[0], b.shape[0] + 1))


def _results(a: Tensor, b: Tensor, num_splits: int | None, backend: str | None) -> Tensor:
    both = _new_results(a, b, num_splits, backend)
    _run(a, b, both[..., :-1], both[..., -1], num_splits, backend)
    return both


_OPTIONS = "int? num_splits, str? backend"
_RETURNING = ReturningOp(
    "tf32_hc_prenorm_gemm", f"Tensor a, Tensor b, {_OPTIONS}", _results, _new_results
)
_WRITING = define_op(
    f"tf32_hc_prenorm_gemm_out(Tensor a, Tensor b, Tensor(a!) d, Tensor(b!) s, {_OPTIONS}) -> ()",
    _run,
    _check,
)
