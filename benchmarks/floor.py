"""The least time that a card could take over a GEMM."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gemm_dispatch.tune.workload import Operands


class Peak(NamedTuple):
    terabytes_per_s: float
    teraflops: float


PEAKS = {"NVIDIA H100 80GB HBM3": Peak(3.35, 790), "NVIDIA H200": Peak(4.8, 790)}
"""Datasheet bandwidth, and what a large 16-bit matmul reaches on random data."""


def floor_us(calls: Sequence[Operands], peak: Peak) -> float:
    """The mean over `calls` of the longer of moving each byte once and doing each FLOP."""

    def of(call: Operands) -> float:
        groups, n, k = call.w.shape
        read = groups if call.counts is None else int(call.counts.count_nonzero())
        moved = (read * n * k + call.x.numel() + call.out.numel()) * call.x.element_size()
        return max(moved / peak.terabytes_per_s, 2 * call.out.numel() * k / peak.teraflops) / 1e6

    return statistics.fmean(map(of, calls))
