"""DeepGEMM's contiguous grouped GEMM, whose tile is as high as the layout's alignment."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry, counts_of
from benchmarks.peers.padding import pad, roomy_rows
from gemm_dispatch.tune.workload import Operands

# Its default is 128, which at decode writes far more padding than output. Its masked layout would
# add nothing: that has the same kernel with tiles of 64 or 128, and a serial scan of the experts.
_ALIGNMENTS = {16: (16, 64), 32: (32, 64), 600: (64, 128), torch.inf: (128,)}
"""By the most rows per expert that they suit."""


class DeepGemm:
    def __init__(self, folder: Path) -> None:
        self._library = importlib.import_module("deep_gemm")

    def entries(self, case: Case, first: Operands) -> list[Entry]:
        if case.dtype != "bfloat16":
            raise ValueError(f"has no {case.dtype} kernel")
        self._library.set_pdl(True)  # as vLLM runs it
        rows = roomy_rows(counts_of(first))
        alignments = next(choice for most, choice in _ALIGNMENTS.items() if rows <= most)
        return [Entry(f"align{a}", functools.partial(self._bind, a)) for a in alignments]

    def _bind(self, alignment: int, call: Operands) -> Bound:
        positions, tile_experts = pad(counts_of(call), alignment)
        rows, (_, n, k) = len(tile_experts) * alignment, call.w.shape
        x = call.x.new_zeros(rows, k).index_copy_(0, positions, call.x)
        row_experts = tile_experts.new_full((rows,), -1)
        row_experts[positions] = tile_experts[positions // alignment]

        def run() -> Tensor:
            out = x.new_empty(rows, n)
            self._library.set_mk_alignment_for_contiguous_layout(alignment)
            self._library.m_grouped_bf16_gemm_nt_contiguous(x, call.w, out, row_experts)
            return out

        return Bound(run, positions)
