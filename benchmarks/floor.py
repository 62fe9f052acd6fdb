"""The least time that a card could take over a GEMM or a layer."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gemm_dispatch.backends.layer import layer_gemms
from gemm_dispatch.problem import Problem
from gemm_dispatch.tune.layer_workload import LayerOperands
from gemm_dispatch.tune.prenorm_workload import PrenormOperands
from gemm_dispatch.tune.workloads import AnyOperands


class Peak(NamedTuple):
    terabytes_per_s: float
    teraflops: float


PEAKS = {"NVIDIA H100 80GB HBM3": Peak(3.35, 790), "NVIDIA H200": Peak(4.8, 790)}
"""Datasheet bandwidth, and what a large 16-bit matmul reaches on random data.

8-bit operands have twice that rate.
"""


def floor_us(calls: Sequence[AnyOperands], peak: Peak) -> float:
    """The mean over `calls` of the longer of moving each byte once and doing each FLOP."""
    problem = calls[0].problem()
    gemms = (problem,) if isinstance(problem, Problem) else layer_gemms(problem)
    rows = problem.total_rows if isinstance(problem, Problem) else problem.rows
    flops = sum(2 * rows * gemm.n * gemm.k / (2 if gemm.x.format else 1) for gemm in gemms)

    def of(call: AnyOperands) -> float:
        if isinstance(call, LayerOperands):  # what lies between its GEMMs need not reach memory
            read, expert_bytes = len(call.topk_ids.unique()), call.w13[0].nbytes + call.w2[0].nbytes
        elif isinstance(call, PrenormOperands):
            read, expert_bytes = 1, call.w.nbytes
        else:
            read = len(call.w) if call.counts is None else int(call.counts.count_nonzero())
            expert_bytes = call.w[0].nbytes
        moved = read * expert_bytes + call.x.nbytes + call.out.nbytes
        return max(moved / peak.terabytes_per_s, flops / peak.teraflops) / 1e6

    return statistics.fmean(map(of, calls))
