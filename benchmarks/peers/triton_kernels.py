"""The ragged `matmul_ogs` of Triton's own kernel library."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry, counts_of
from benchmarks.peers.padding import roomy_rows
from gemm_dispatch.tune.workload import Operands

_TILE_ROWS = (16, 32, 64, 128)


def _tile_for(rows: float) -> int:
    return next((tile for tile in _TILE_ROWS if rows <= tile), _TILE_ROWS[-1])


class TritonKernels:
    def __init__(self, folder: Path) -> None:
        self._matmul = importlib.import_module("triton_kernels.matmul_ogs").matmul_ogs
        self._routing = importlib.import_module("triton_kernels.routing")

    def entries(self, case: Case, first: Operands) -> list[Entry]:
        entries = [Entry("default", functools.partial(self._bind, case, None))]
        # It fits its tile to the mean, so up to half of the experts spill into a second one.
        roomy = _tile_for(roomy_rows(counts_of(first)))
        if roomy != _tile_for(case.rows // case.groups):
            entries.append(Entry(f"rows{roomy}", functools.partial(self._bind, case, roomy)))
        return entries

    def _bind(self, case: Case, expected_rows: int | None, call: Operands) -> Bound:
        counts = counts_of(call).int().clone()  # aligned, or Triton compiles a second variant
        routing = self._routing.RoutingData(
            gate_scal=None,
            expt_hist=counts,
            n_expts_tot=case.groups,
            n_expts_act=case.top_k,
            expt_data=self._routing.compute_expt_data_torch(counts, case.groups, case.rows),
            expected_tokens_per_expt=expected_rows,
        )
        return Bound(functools.partial(self._matmul, call.x, call.w.mT, None, routing))
