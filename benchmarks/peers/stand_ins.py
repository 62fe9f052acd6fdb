"""Stand-ins for the align, activation and sum kernels of the peers' compiled libraries."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FEW_PAIRS = 512
_MIN_BINS = 512
"""One compiled kernel serves every usual number of experts."""
_ACTIVATION_ROWS, _ACTIVATION_COLS = 4, 256
_SUM_COLS = 1024


class Aligned(NamedTuple):
    """Rows sorted by expert, with each expert's padded to whole tiles."""

    row_pairs: Tensor
    """Each row's flat index in `topk_ids`; their number, for padding."""
    tile_experts: Tensor
    padded_rows: Tensor


def align(ids: Tensor, tile_rows: int, experts: int) -> Aligned:
    """As the peers' own does, it makes room for the worst routing, and ranks with atomics."""
    kernels, pairs = _kernels(), ids.numel()
    capacity = pairs + min(pairs, experts) * (tile_rows - 1)
    tiles = _cdiv(capacity, tile_rows)
    aligned = Aligned(ids.new_empty(capacity), ids.new_empty(tiles), ids.new_empty(1))
    bins = max(1 << (experts - 1).bit_length(), _MIN_BINS)
    options = {"BLOCK": _FEW_PAIRS, "num_warps": 16, **_chaining(ids)}
    if pairs <= _FEW_PAIRS:
        counters = ids.new_empty(experts, kernels.SPREAD.value)
        sizes = pairs, capacity, tile_rows, experts
        kernels.align_few[(1,)](ids, counters, *aligned, *sizes, BINS=bins, **options)
        return aligned
    counters, ranks = ids.new_zeros(experts, kernels.SPREAD.value), torch.empty_like(ids)
    grid = (_cdiv(pairs, _FEW_PAIRS),)
    kernels.rank_many[grid](ids, counters, ranks, aligned.row_pairs, pairs, capacity, **options)
    kernels.place_many[grid](
        ids, counters, ranks, *aligned, pairs, tile_rows, experts, BINS=bins, **options
    )
    return aligned


def silu_and_mul(product: Tensor, pairs: int, row_pairs: Tensor | None = None) -> Tensor:
    """Given `row_pairs`, the rows are the aligned ones, and it skips their padding."""
    rows, width = product.shape[:-1].numel(), product.shape[-1] // 2
    out = product.new_empty(rows, width)
    grid = (_cdiv(rows, _ACTIVATION_ROWS) * _cdiv(width, _ACTIVATION_COLS),)
    options = {"ROWS": _ACTIVATION_ROWS, "COLS": _ACTIVATION_COLS, **_chaining(out)}
    _kernels().silu_and_mul[grid](product, out, row_pairs, rows, pairs, width, **options)
    return out


def sum_choices(terms: Tensor, out: Tensor) -> Tensor:
    tokens, top_k, width = terms.shape
    grid = (tokens * _cdiv(width, _SUM_COLS),)
    _kernels().sum_choices[grid](terms, out, width, TOP_K=top_k, COLS=_SUM_COLS, **_chaining(out))
    return out


def _kernels() -> Any:
    return importlib.import_module("benchmarks.peers.stand_in_kernels")  # it needs Triton


def _chaining(operand: Tensor) -> dict[str, bool]:
    return dict.fromkeys(("CHAINED", "launch_pdl"), not operand.is_cpu)


def _cdiv(size: int, step: int) -> int:
    return -(-size // step)
