"""The family of kernels that a call keeps to under `batch_invariant()`.

Backends offer such a problem only kernels that sum K in one order whatever the rows are. But the
order differs between backends, and fused layers round less often than composed ones. So the family
is chosen for a stand-in, which has the call's weights and none of its batch.
"""

from __future__ import annotations

from dataclasses import replace

from gemm_dispatch.formats import contiguous_rows
from gemm_dispatch.layer_problem import AnyProblem, LayerProblem
from gemm_dispatch.problem import Counts

PREFERENCE = ("hopper", "cutlass", "gemv", "hgemm", "torch")
"""The best over all batch sizes first."""
_ROWS = 64


def stand_in(problem: AnyProblem) -> AnyProblem:
    if isinstance(problem, LayerProblem):
        tokens = contiguous_rows(_ROWS, problem.hidden, problem.dtype)
        return replace(problem, tokens=_ROWS, x=tokens, out=tokens)
    x = contiguous_rows(_ROWS, problem.k, problem.dtype, problem.x.format)
    out = contiguous_rows(_ROWS, problem.n, problem.dtype)
    return replace(problem, rows=_ROWS, x=x, out=out, counts=Counts())


def family(kernel: str, problem: AnyProblem) -> str:
    """`hopper` for a GEMM's kernel, `hopper/sorted` for a layer's."""
    return kernel.partition("_" if isinstance(problem, LayerProblem) else "/")[0]
