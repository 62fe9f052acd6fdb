"""`explain`: what a call would run, without running it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gemm_dispatch.dispatch.explanation import Explanation, explain_problem
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.layer_problem import AnyProblem
from gemm_dispatch.ops.dense import batched_gemm_problem, gemm_problem, permute102_problem
from gemm_dispatch.ops.grouped import group_gemm_problem
from gemm_dispatch.ops.integer import int_matmul_problem, int_scaled_matmul_problem
from gemm_dispatch.ops.layer import fused_moe_problem
from gemm_dispatch.ops.linear import linear_problem
from gemm_dispatch.ops.masked import masked_group_gemm_problem
from gemm_dispatch.ops.prenorm import prenorm_problem

PROBLEM_OF: dict[str, Callable[..., AnyProblem]] = {
    "group_gemm": group_gemm_problem,
    "masked_group_gemm": masked_group_gemm_problem,
    "batched_gemm": batched_gemm_problem,
    "gemm": gemm_problem,
    "linear": linear_problem,
    "fused_moe": fused_moe_problem,
    "int_matmul": int_matmul_problem,
    "int_scaled_matmul": int_scaled_matmul_problem,
    "permute102_baddbmm_permute102": permute102_problem,
    "tf32_hc_prenorm_gemm": prenorm_problem,
}


def explain(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Explanation:
    """The kernel that `op(*args, **kwargs)` gets, why, and how every backend compares.

    `op` is one of this package's ops, or its name. Print the result.
    """
    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    if name not in PROBLEM_OF:
        raise ValueError(f"op must be one of {', '.join(PROBLEM_OF)}, got {op!r}")
    forced = forced_backend(kwargs.pop("backend", None))
    return explain_problem(PROBLEM_OF[name](*args, **kwargs), forced)
