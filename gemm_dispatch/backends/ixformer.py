"""The optional `ixformer` backend: the dense GEMMs of Iluvatar's own package."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from gemm_dispatch.backends import cost, ixformer_api
from gemm_dispatch.backends.base import Backend, Kernel
from gemm_dispatch.backends.native import needs_dtype, needs_plain_weights
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Device, Operand, Problem


class IxformerBackend(Backend):
    name = "ixformer"
    revision = 1
    is_opt_in = True  # it has never run on the vendor's hardware, and the tuner checks its results

    def missing(self, device: Device) -> str | None:
        if not device.is_cuda and torch.cuda.is_available():  # it might hand the card our addresses
            return f"needs a CUDA device, not {device.handle.type}"
        matmul, linear = ixformer_api.find("matmul"), ixformer_api.find("linear")
        return linear if isinstance(matmul, str) and isinstance(linear, str) else None

    def refusals(self, problem: Problem) -> list[str]:
        if problem.counts or problem.groups != 1:
            return ["takes only gemm and linear"]
        if reasons := needs_plain_weights(problem):
            return reasons
        lacks_bfloat16 = problem.device.capability == (7, 0)
        reasons = needs_dtype(problem, (torch.float16,) if lacks_bfloat16 else HALF_DTYPES)
        if problem.is_empty:
            return reasons
        if problem.k == 0:
            return [*reasons, "needs K to be positive"]
        function = _function_for(problem)
        if isinstance(absent := ixformer_api.find(function), str):
            reasons.append(absent)
        if function == "matmul" and problem.bias:
            reasons.append("adds a bias only to weights stored [N, K]")
        return [
            *reasons,
            *_needs_contiguous("x", problem.x, problem.rows, problem.k),
            *_needs_contiguous("weights", problem.w, problem.n, problem.k, function == "matmul"),
            *(_needs_contiguous("bias", problem.bias, 1, problem.n) if problem.bias else []),
        ]

    def candidates(self, problem: Problem) -> dict[str, float]:
        """Its one kernel competes with no other on its estimate."""
        return {_function_for(problem): cost.LAUNCH_US}

    def prepare(self, problem: Problem, candidate: str) -> Kernel:
        function = ixformer_api.find(_function_for(problem))
        assert callable(function)
        rows, n, k = problem.rows, problem.n, problem.k
        w_shape = (n, k) if candidate == "linear" else (k, n)
        out_strides = problem.out.row, problem.out.col
        card = problem.device.handle.index if problem.device.is_cuda else -1  # -1 changes nothing

        def run(x: Any, w: Any, bias: Tensor | None, counts: Tensor | None, out: Tensor) -> None:
            operands = [_matrix(x, rows, k), _matrix(w, *w_shape)]
            operands += [] if bias is None else [_matrix(bias, 1, n)[0]]
            with torch.cuda.device(card):
                result = ixformer_api.as_tensor(function(*operands))
            if result.shape != (rows, n) or result.dtype != problem.dtype:
                raise RuntimeError(
                    f"ixformer's {candidate} returned {result.dtype} {list(result.shape)}, "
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
