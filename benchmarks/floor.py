"""The least time that a card could take over a GEMM or a layer."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gemm_dispatch.tune.layer_workload import AnyOperands, LayerOperands


class Peak(NamedTuple):
    terabytes_per_s: float
    teraflops: float


PEAKS = {"NVIDIA H100 80GB HBM3": Peak(3.35, 790), "NVIDIA H200": Peak(4.8, 790)}
"""Datasheet bandwidth, and what a large 16-bit matmul reaches on random data."""


def floor_us(calls: Sequence[AnyOperands], peak: Peak) -> float:
    """The mean over `calls` of the longer of moving each byte once and doing each FLOP."""

    def of(call: AnyOperands) -> float:
        if isinstance(call, LayerOperands):  # what lies between its GEMMs need not reach memory
            rows, read = call.topk_ids.numel(), len(call.topk_ids.unique())
            weights = call.w13[0].numel() + call.w2[0].numel()
        else:
            rows, weights = call.out.shape[:-1].numel(), call.w[0].numel()
            read = len(call.w) if call.counts is None else int(call.counts.count_nonzero())
        moved = (read * weights + call.x.numel() + call.out.numel()) * call.x.element_size()
        return max(moved / peak.terabytes_per_s, 2 * rows * weights / peak.teraflops) / 1e6

    return statistics.fmean(map(of, calls))
