"""The ragged `matmul_ogs` of Triton's own kernel library: a GEMM, and an mxfp4 layer."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry, counts_of, quantized
from benchmarks.peers.padding import roomy_rows
from gemm_dispatch.formats.nibbles import unpack
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.workloads.arrays import plain
from gemm_dispatch.tune.workloads.gemm import GemmOperands
from gemm_dispatch.tune.workloads.layer import LayerOperands

_TILE_ROWS = (16, 32, 64, 128)
_REPACKING_STEPS = 8
"""Repacking takes several times the size of what it is given."""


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


class _Settings(NamedTuple):
    warps: int
    """8 take 256 rows of the weights to a tile, and 4 take 128."""
    expected_rows: int | None = None
    splits_k: bool = False
    """Whether it may, where it sees few tiles."""

    def __str__(self) -> str:
        rows = f"-rows{self.expected_rows}" if self.expected_rows else ""
        return f"w{self.warps}{rows}{'-splitk' * self.splits_k}"


class TritonKernelsLayer:
    """Two calls: one that gathers and activates, and one that weights and sums."""

    def __init__(self, folder: Path) -> None:
        self._library = library = _module("matmul_ogs")
        silu = importlib.import_module("benchmarks.peers.stand_in_kernels").interleaved_silu
        self._activation = library.FusedActivation(library.FnSpecs("silu", silu, ()), (), 2)

    def entries(self, case: Case, first: LayerOperands) -> list[Entry]:
        if case.dtype != "bfloat16":
            raise ValueError(f"has no mxfp4 kernel for {case.dtype}")
        roomy = _tile_for(roomy_rows(first.topk_ids.flatten().bincount()))
        variants = [_Settings(8), _Settings(4, roomy)]  # the first is how vLLM runs it
        if case.rows <= case.groups * _TILE_ROWS[0]:
            variants.append(_Settings(4, roomy, splits_k=True))
        values = functools.cache(_hopper_values)  # once for each copy of the weights
        return [Entry(str(v), functools.partial(self._bind, case, v, values)) for v in variants]

    def _bind(
        self, case: Case, settings: _Settings, values: Callable[..., Any], call: LayerOperands
    ) -> Bound:
        library, flags = self._library, _module("matmul_ogs_details.opt_flags")
        ids = call.topk_ids.flatten()
        routing = _routing_data(case, ids.bincount(minlength=case.groups), settings.expected_rows)
        row_pairs = ids.argsort(stable=True).int()
        pair_rows = row_pairs.argsort().int()

        def gemm(w: QuantizedTensor, gated: bool, **options: object) -> Callable[[Tensor], Tensor]:
            scales = _hopper_scales(w, gated, settings.warps)
            return functools.partial(
                library.matmul_ogs,
                w=values(w, gated),
                bias=None,
                routing_data=routing,
                precision_config=library.PrecisionConfig(weight_scale=scales),
                **options,
            )

        gather = library.GatherIndx(row_pairs, pair_rows)
        scatter = library.ScatterIndx(pair_rows, row_pairs)
        row_weights = call.topk_weights.flatten()[row_pairs]
        up = gemm(quantized(call.w13), True, gather_indx=gather, fused_activation=self._activation)
        down = gemm(quantized(call.w2), False, scatter_indx=scatter, gammas=row_weights)

        def run() -> Tensor:
            flags.update_opt_flags_constraints({} if settings.splits_k else {"split_k": 1})
            try:
                return down(up(call.x))
            finally:
                flags.reset_opt_flags_constraints()

        return Bound(run)


def _hopper_values(w: QuantizedTensor, gated: bool) -> Any:
    def in_order(packs: Tensor) -> Tensor:
        nibbles = unpack(packs, 2 * packs.shape[2])
        return nibbles[..., ::2] | nibbles[..., 1::2] << 4

    (experts, n, k), tensor = w.shape, _module("tensor")
    layout = _module("tensor_details.layout").HopperMXValueLayout(w.values.mT.shape, mx_axis=1)
    parts = [_swizzled(in_order(part), gated, layout) for part in w.values.chunk(_REPACKING_STEPS)]
    return tensor.Tensor(tensor.Storage(torch.cat(parts).mT, layout), tensor.FP4, [experts, k, n])


def _hopper_scales(w: QuantizedTensor, gated: bool, warps: int) -> Any:
    # It reads four scales of a row at a time, without a mask.
    scales, tensor = functional.pad(w.scales, (0, -w.scales.shape[2] % 4)), _module("tensor")
    layout = _module("tensor_details.layout").HopperMXScaleLayout(scales.mT.shape, 1, warps)
    storage = tensor.Storage(_swizzled(scales, gated, layout).mT, layout)
    return tensor.Tensor(storage, shape=list(scales.mT.shape))


def _swizzled(rows: Tensor, gated: bool, layout: Any) -> Tensor:
    """From and to `[E, N, .]`. Its fused activation needs each gate row beside its up row."""
    if gated:
        rows = rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    swizzled: Tensor = layout.swizzle_data(rows.contiguous().mT)
    return swizzled.mT
