"""The optional `ixformer` backend: the dense GEMMs of Iluvatar's own package."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import Backend, GemmFamily, Kernel
from gemm_dispatch.backends.ixformer import api
from gemm_dispatch.backends.native.limits import needs_dtype
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Device, Operand, Problem

__all__ = ["BACKEND", "api"]


def _missing(device: Device) -> str | None:
    if not device.is_cuda and torch.cuda.is_available():  # it might hand the card our addresses
        return f"needs a CUDA device, not {device.handle.type}"
    matmul, linear = api.find("matmul"), api.find("linear")
    return linear if isinstance(matmul, str) and isinstance(linear, str) else None


class Ixformer(GemmFamily[None]):
    def limits(self, problem: Problem) -> list[str]:
        if problem.counts or problem.groups != 1:
            return ["takes only gemm and linear"]
        lacks_bfloat16 = problem.device.capability == (7, 0)
        reasons = needs_dtype(problem, (torch.float16,) if lacks_bfloat16 else HALF_DTYPES)
        if problem.is_empty:
            return reasons
        if problem.k == 0:
            return [*reasons, "needs K to be positive"]
        function = _function_for(problem)
        if isinstance(absent := api.find(function), str):
            reasons.append(absent)
        if function == "matmul" and problem.bias:
            reasons.append("adds a bias only to weights stored [N, K]")
        return [
            *reasons,
            *_needs_contiguous("x", problem.x, problem.rows, problem.k),
            *_needs_contiguous("weights", problem.w, problem.n, problem.k, function == "matmul"),
            *(_needs_contiguous("bias", problem.bias, 1, problem.n) if problem.bias else []),
        ]

    def variants(self, problem: Problem) -> dict[str, None]:
        return {_function_for(problem): None}

    def estimate_us(self, problem: Problem, variant: None) -> float:
        return cost.LAUNCH_US  # it competes with no other kernel on its estimate

    def prepare(self, problem: Problem, name: str) -> Kernel:
        function = api.find(_function_for(problem))
        assert callable(function)
        rows, n, k = problem.rows, problem.n, problem.k
        w_shape = (n, k) if name == "linear" else (k, n)
        out_strides = problem.out.row, problem.out.col
        card = problem.device.handle.index if problem.device.is_cuda else -1  # -1 changes nothing

        def run(x: Any, w: Any, bias: Tensor | None, counts: Tensor | None, out: Tensor) -> None:
            operands = [_matrix(x, rows, k), _matrix(w, *w_shape)]
            operands += [] if bias is None else [_matrix(bias, 1, n)[0]]
            with torch.cuda.device(card):
                result = api.as_tensor(function(*operands))
            if result.shape != (rows, n) or result.dtype != problem.dtype:
                raise RuntimeError(
                    f"ixformer's {name} returned {result.dtype} {list(result.shape)}, "
                    f"not {problem.dtype} {[rows, n]}"
                )
            out.as_strided((rows, n), out_strides).copy_(result)

        return run


def _function_for(problem: Problem) -> Literal["matmul", "linear"]:
    return "matmul" if problem.w.layout == "col" else "linear"


def _matrix(tensor: Tensor, rows: int, cols: int) -> Tensor:
    return tensor.detach().as_strided((rows, cols), (cols, 1))


def _needs_contiguous(
    name: str, operand: Operand, rows: int, cols: int, transposed: bool = False
) -> list[str]:
    """CoreX gets a misaligned pair of halves silently wrong, so every row must be aligned."""
    strides = (0, 1, rows) if transposed else (0, cols, 1)
    packed = Operand.of((1, rows, cols), strides, 0, torch.float16.itemsize)
    if operand.strides == packed.strides and operand.alignment == VECTOR_BYTES:
        return []
    return [f"{name} needs to be contiguous, in rows aligned to {VECTOR_BYTES} bytes"]


_GEMM = Ixformer()
# It has never run on the vendor's hardware, and the tuner checks its results.
# It may launch on a stream that a graph does not record.
BACKEND = Backend("ixformer", _missing, (_GEMM,), is_opt_in=True, is_capturable=False)
