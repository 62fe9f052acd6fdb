"""The `cublas` backend: the cuBLAS that torch loaded, and cuBLASLt's alternative algorithms."""

from __future__ import annotations

from typing import Any

import torch

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.contract import Backend
from gemm_dispatch.backends.native.extension import kernels, why_no_kernels
from gemm_dispatch.backends.native.gemm import NativeGemm
from gemm_dispatch.backends.native.launch import on_card
from gemm_dispatch.backends.native.limits import is_in_whole_vectors, needs_dtype, needs_layout
from gemm_dispatch.backends.native.shapes import native_shape
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Device, Operand, Problem

_GEMM_EX = "gemm_ex"
_MAX_LT_BATCH = 65_535
_MAX_LT_BIAS_SPAN = 2**29  # its kernels address the bias in 32 bits
_FP32_FLOPS_PER_US = 3.6e5  # per multiprocessor, without tensor cores
_CALL_US = 6.0  # each ragged group is a call of its own


def _missing(device: Device) -> str | None:
    if reason := why_no_kernels(device):
        return reason
    if not hasattr(kernels(), "plan_cublas"):
        return "left out of this build, which found no cuBLAS headers"
    return kernels().why_no_cublas() or None


class Cublas(NativeGemm[int]):
    """A variant is an algorithm's place in cuBLASLt's list, from 1, or 0 for `gemm_ex`."""

    reads_host_counts = True

    def limits(self, problem: Problem) -> list[str]:
        has_bfloat16 = problem.device.capability > (7, 0)
        reasons = needs_dtype(
            problem, (*(HALF_DTYPES if has_bfloat16 else (torch.float16,)), torch.float32)
        )
        if problem.is_masked:
            return [*reasons, "takes no masked groups"]
        if problem.counts and not problem.counts.on_host:
            reasons.append("needs the expert counts on the host")
        if problem.is_empty or problem.groups == 0 or problem.k == 0:
            return reasons  # nothing is multiplied
        return [
            *reasons,
            *_needs_blas_matrix("x", problem.x, problem.rows, problem.k),
            *_needs_blas_matrix("weights", problem.w, problem.n, problem.k),
            *_needs_blas_matrix("out", problem.out, problem.rows, problem.n),
        ]

    def offers(self, problem: Problem, name: str) -> bool:
        return name == _GEMM_EX or name in _lt_algorithms(problem)  # asking cuBLASLt takes a while

    def variants(self, problem: Problem) -> dict[str, int]:
        ranks: dict[str, int] = {}
        for rank, name in enumerate([_GEMM_EX, *_lt_algorithms(problem)]):
            ranks.setdefault(name, rank)
        return ranks

    def estimate_us(self, problem: Problem, variant: int) -> float:
        bias_us = _bias_us(problem) if problem.bias and variant == 0 else 0
        return _product_us(problem) * (1 + 0.005 * variant**2) + bias_us

    def plan(self, problem: Problem, shape: Any, name: str) -> Any:
        if name == _GEMM_EX:
            return kernels().plan_cublas(shape)
        return kernels().plan_cublas_lt(shape, name)


def _needs_blas_matrix(name: str, operand: Operand, rows: int, cols: int) -> list[str]:
    if reasons := needs_layout(name, operand, transposable=True):
        return reasons
    stride, lines, length = (
        (operand.row, rows, cols) if operand.layout == "row" else (operand.col, cols, rows)
    )
    if lines == 1 or length <= stride < 2**31:
        return []
    return [f"{name} needs a leading stride from {length} to 2^31 - 1, not {stride}"]


def _lt_algorithms(problem: Problem) -> list[str]:
    """What cuBLASLt suggests for exactly this problem, its favourite first."""
    if problem.counts or problem.is_empty or problem.k == 0 or problem.groups > _MAX_LT_BATCH:
        return []
    if not is_in_whole_vectors(problem):
        return []  # its kernels for these may add the bias in a second pass, after rounding
    if problem.bias and not (
        problem.bias.layout == problem.out.layout == "row"
        and problem.bias.alignment == VECTOR_BYTES
        and problem.groups * problem.bias.group < _MAX_LT_BIAS_SPAN
    ):
        return []
    if not torch.cuda.is_available():
        return []  # the problem describes a card that is not here to ask
    if not hasattr(kernels(), "cublas_lt_algorithms"):
        return []  # CoreX has no cuBLASLt
    names: list[str] = on_card(problem.device, kernels().cublas_lt_algorithms)(
        native_shape(problem)
    )
    return names


def _product_us(problem: Problem) -> float:
    if problem.dtype in HALF_DTYPES and is_in_whole_vectors(problem):
        # Its tiles come in many heights, down to 8 rows. Each ragged group ends in a thin wave.
        tensor_us = (1.1 if problem.counts else 0.89) * cost.tensor_us(problem, 8)
        busy_us = cost.overlapped(1.03 * cost.memory_us(problem), tensor_us)
    elif problem.dtype in HALF_DTYPES:
        busy_us = max(2 * cost.memory_us(problem), 6 * cost.tensor_us(problem, 64))
    else:
        flops = 2 * problem.total_rows * problem.n * problem.k
        rate = _FP32_FLOPS_PER_US * problem.device.multiprocessors
        busy_us = max(1.2 * cost.memory_us(problem), flops / rate)
    calls_us = _CALL_US * cost.active_groups(problem) if problem.counts else 0
    return 2 * cost.LAUNCH_US + calls_us + busy_us


def _bias_us(problem: Problem) -> float:
    """`gemm_ex` writes the product in fp32, then reads it back to add the bias."""
    moved = 2 * problem.total_rows * problem.n * torch.float32.itemsize
    launches = cost.active_groups(problem) if problem.counts else 1
    return launches * cost.LAUNCH_US + moved / cost.dram_bytes_per_us(problem.device)


BACKEND = Backend("cublas", _missing, (Cublas(),))
