"""The least time that a card could take over a GEMM or a layer."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gemm_dispatch.backends.cost import grouped_rows
from gemm_dispatch.problem import Problem
from gemm_dispatch.tune.workloads.base import Operands


class Peak(NamedTuple):
    terabytes_per_s: float
    teraflops: float


PEAKS = {"NVIDIA H100 80GB HBM3": Peak(3.35, 790), "NVIDIA H200": Peak(4.8, 790)}
"""Datasheet bandwidth, and what a large 16-bit matmul reaches on random data.

8-bit operands have twice that rate.
"""


def floor_us(calls: Sequence[Operands], peak: Peak) -> float:
    """The mean over `calls` of the longer of moving each byte once and doing each FLOP."""
    flops = sum(map(_flops, calls[0].gemms()))
    # What lies between a layer's GEMMs need not reach memory.
    moved = (call.weight_bytes_read() + call.x.nbytes + call.out.nbytes for call in calls)
    times = (max(size / peak.terabytes_per_s, flops / peak.teraflops) for size in moved)
    return statistics.fmean(times) / 1e6


def _flops(gemm: Problem) -> float:
    """As 16-bit ones, and without the rows of other ranks' experts."""
    return 2 * grouped_rows(gemm) * gemm.n * gemm.k / (2 if gemm.x.format else 1)
