"""DeepGEMM's pre-norm GEMM, and its contiguous and masked grouped ones."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry, counts_of, quantized
from benchmarks.masked import Buffers
from benchmarks.peers.padding import pad, roomy_rows
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.workloads.gemm import GemmOperands
from gemm_dispatch.tune.workloads.prenorm import PrenormOperands

# Its default is 128, which at decode writes far more padding than output. Its masked layout would
# add nothing: that has the same kernel with tiles of 64 or 128, and a serial scan of the experts.
_ALIGNMENTS = {16: (16, 64), 32: (32, 64), 600: (64, 128), torch.inf: (128,)}
"""Its tiles' heights, by the most rows per expert that they suit."""
_PRENORM_SPLITS = (None, 16)


class DeepGemm:
    def __init__(self, folder: Path) -> None:
        self._library = importlib.import_module("deep_gemm")

    def entries(self, case: Case, first: GemmOperands) -> list[Entry]:
        if case.dtype != "bfloat16":
            raise ValueError(f"has no {case.dtype} kernel")
        self._library.set_pdl(True)  # as vLLM runs it
        if case.suite == "masked":
            return [Entry("masked", functools.partial(self._bind_masked, case.tokens))]
        rows = roomy_rows(counts_of(first))
        alignments = next(choice for most, choice in _ALIGNMENTS.items() if rows <= most)
        return [Entry(f"align{a}", functools.partial(self._bind, a)) for a in alignments]

    def _bind(self, alignment: int, call: GemmOperands) -> Bound:
        positions, tile_experts = pad(counts_of(call), alignment)
        rows = len(tile_experts) * alignment
        multiply = self._on_padded_rows(call, positions, rows)
        row_experts = tile_experts.new_full((rows,), -1)
        row_experts[positions] = tile_experts[positions // alignment]

        def run() -> Tensor:
            out = call.out.new_empty(rows, call.w.shape[1])
            self._library.set_mk_alignment_for_contiguous_layout(alignment)
            multiply(out, row_experts)
            return out

        return Bound(run, positions)

    def _bind_masked(self, expected_rows: int, call: GemmOperands) -> Bound:
        x, out, valid = Buffers.of(call)
        if isinstance(x, QuantizedTensor):
            w, scales = quantized(call.w), x.scales.mT.contiguous().mT
            multiply = functools.partial(
                self._library.m_grouped_fp8_gemm_nt_masked,
                (x.values, scales),
                (w.values, w.scales),
                disable_ue8m0_cast=True,
            )
        else:
            multiply = functools.partial(self._library.m_grouped_bf16_gemm_nt_masked, x, call.w)

        def run() -> Tensor:
            multiply(out, call.counts, expected_rows)
            return out.flatten(0, 1)

        return Bound(run, valid)

    def _on_padded_rows(
        self, call: GemmOperands, positions: Tensor, rows: int
    ) -> Callable[[Tensor, Tensor], None]:
        def padded(x: Tensor) -> Tensor:
            return x.new_zeros(rows, x.shape[1]).index_copy_(0, positions, x)

        library, x = self._library, call.x
        if not isinstance(x, QuantizedTensor):
            return functools.partial(library.m_grouped_bf16_gemm_nt_contiguous, padded(x), call.w)
        w, values = quantized(call.w), padded(x.values.view(torch.uint8)).view(x.values.dtype)
        # With the rows contiguous, or every call would first launch a kernel to transpose them.
        scales = x.scales.new_empty(x.scales.shape[1], rows).T.copy_(padded(x.scales))
        return functools.partial(
            library.m_grouped_fp8_gemm_nt_contiguous,
            (values, scales),
            (w.values, w.scales),
            disable_ue8m0_cast=True,
        )


class DeepGemmPrenorm:
    def __init__(self, folder: Path) -> None:
        self._library = importlib.import_module("deep_gemm")

    def entries(self, case: Case, first: PrenormOperands) -> list[Entry]:
        self._library.set_pdl(True)
        return [Entry(f"splits{s or 1}", functools.partial(self._bind, s)) for s in _PRENORM_SPLITS]

    def _bind(self, splits: int | None, call: PrenormOperands) -> Bound:
        a, b, *results = call
        parts = [r.new_empty(splits, *r.shape) for r in results] if splits else results

        def run() -> Tensor:
            self._library.tf32_hc_prenorm_gemm(a, b, *parts, num_splits=splits)
            for result, partial in zip(results, parts, strict=True):
                if splits:
                    torch.sum(partial, 0, out=result)
            return call.out

        return Bound(run)
