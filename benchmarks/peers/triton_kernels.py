"""The ragged `matmul_ogs` of Triton's own kernel library."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry, counts_of
from benchmarks.peers.padding import roomy_rows
from gemm_dispatch.tune.workloads.arrays import plain
from gemm_dispatch.tune.workloads.gemm import GemmOperands

_TILE_ROWS = (16, 32, 64, 128)


def _tile_for(rows: float) -> int:
    return next((tile for tile in _TILE_ROWS if rows <= tile), _TILE_ROWS[-1])


def _module(name: str) -> Any:
    return importlib.import_module(f"triton_kernels.{name}")


def _routing_data(case: Case, counts: Tensor, expected_rows: int | None) -> Any:
    routing = _module("routing")
    counts = counts.int().clone()  # aligned, or Triton compiles a second variant
    return routing.RoutingData(
        gate_scal=None,
        expt_hist=counts,
        n_expts_tot=case.groups,
        n_expts_act=case.top_k,
        expt_data=routing.compute_expt_data_torch(counts, case.groups, case.rows),
        expected_tokens_per_expt=expected_rows,
    )


class TritonKernels:
    def __init__(self, folder: Path) -> None:
        self._matmul = _module("matmul_ogs").matmul_ogs

    def entries(self, case: Case, first: GemmOperands) -> list[Entry]:
        entries = [Entry("default", functools.partial(self._bind, case, None))]
        # It fits its tile to the mean, so up to half of the experts spill into a second one.
        roomy = _tile_for(roomy_rows(counts_of(first)))
        if roomy != _tile_for(case.rows // case.groups):
            entries.append(Entry(f"rows{roomy}", functools.partial(self._bind, case, roomy)))
        return entries

    def _bind(self, case: Case, expected_rows: int | None, call: GemmOperands) -> Bound:
        routing = _routing_data(case, counts_of(call), expected_rows)
        return Bound(functools.partial(self._matmul, call.x, plain(call.w).mT, None, routing))
