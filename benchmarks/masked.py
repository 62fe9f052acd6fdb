"""The `masked` suite: a ragged call's rows, moved into a buffer for each expert."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import gemm_dispatch
from benchmarks import cases
from benchmarks.contestants import candidates_for, chosen
from benchmarks.entry import Bound, Entry, counts_of
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.masked import masked_group_gemm_problem
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.workloads.arrays import for_kernels
from gemm_dispatch.tune.workloads.gemm import GemmOperands


class Buffers(NamedTuple):
    x: AnyTensor
    out: Tensor
    valid: Tensor
    """Where the valid rows are, once the buffers are joined."""

    @staticmethod
    def of(call: GemmOperands) -> Buffers:
        counts, x = counts_of(call).to(call.out.device), call.x
        lead = len(counts), cases.MASKED_CAPACITY
        if counts.max() > lead[1]:
            raise ValueError(f"an expert has more than the {lead[1]} rows of its buffer")
        is_valid = torch.arange(lead[1], device=counts.device) < counts[:, None]

        def spread(rows: Tensor) -> Tensor:
            buffers = rows.new_zeros(*lead, rows.shape[1])
            buffers[is_valid] = rows
            return buffers

        if isinstance(x, QuantizedTensor):
            values = spread(x.values.view(torch.uint8)).view(x.values.dtype)
            x = x.with_parts([values, spread(x.scales)])
        else:
            x = spread(x)
        out = call.out.new_empty(*lead, call.out.shape[1])
        return Buffers(x, out, is_valid.flatten().nonzero().flatten())


def installed(case: cases.Case, first: GemmOperands) -> list[Entry]:
    op, expected = gemm_dispatch.masked_group_gemm, case.rows

    def bind(call: GemmOperands) -> Bound:
        (x, out, valid), counts = Buffers.of(call), counts_of(call)
        return Bound(
            lambda: op(x, call.w, counts, expected_rows=expected, out=out).flatten(0, 1), valid
        )

    return chosen(bind, op, Buffers.of(first).x, first.w, first.counts, expected_rows=expected)


def candidates(case: cases.Case, first: GemmOperands, within: float) -> list[Entry]:
    def bind(kernel: Callable[..., None], call: GemmOperands) -> Bound:
        x, out, valid = Buffers.of(call)

        def run() -> Tensor:
            kernel(for_kernels(x), for_kernels(call.w), None, call.counts, out)
            return out.flatten(0, 1)

        return Bound(run, valid)

    x, counts = Buffers.of(first).x, counts_of(first)
    problem = masked_group_gemm_problem(x, first.w, counts, expected_rows=case.rows)
    return candidates_for(problem, bind, within)
