"""A token, its routing weights and its ids in one row, so that one collective moves all three."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.problem import VECTOR_BYTES

_WORD = torch.int64


class Fields(NamedTuple):
    """Views of `[rows, words]` packets."""

    hidden: Tensor
    weights: Tensor
    ids: Tensor
    sender_experts: Tensor
    """How many experts the sending rank holds."""


class Packing:
    """Rows are whole vectors, so kernels read the hidden states where they arrive."""

    def __init__(self, hidden: Tensor, top_k: int) -> None:
        self._device = hidden.device
        wide = torch.promote_types(hidden.dtype, torch.float32)
        sizes = (hidden.dtype, hidden.shape[1]), (wide, top_k), (torch.int32, top_k + 1)
        self._spans, end = [], 0
        for dtype, count in sizes:
            start = (end + dtype.itemsize - 1) // dtype.itemsize
            self._spans.append((dtype, start, count))
            end = (start + count) * dtype.itemsize
        self._words = (end + VECTOR_BYTES - 1) // VECTOR_BYTES * (VECTOR_BYTES // _WORD.itemsize)

    def empty(self, rows: int) -> Tensor:
        return torch.empty(rows, self._words, dtype=_WORD, device=self._device)

    def pack(self, hidden: Tensor, weights: Tensor, ids: Tensor, experts: int, rows: int) -> Tensor:
        """`rows` packets: the tokens, then ones that chose no expert."""
        packets, tokens = self.empty(rows), hidden.shape[0]
        packets[tokens:].fill_(-1)  # every bit, which makes each id -1
        fields = self.fields(packets)
        fields.hidden[:tokens].copy_(hidden)
        fields.weights[:tokens].copy_(weights)
        # An int64 id that wrapped round could name an expert.
        fields.ids[:tokens].copy_(ids.clamp(-1, torch.iinfo(torch.int32).max))
        fields.sender_experts.fill_(experts)
        return packets

    def fields(self, packets: Tensor) -> Fields:
        hidden, weights, integers = (
            packets.view(dtype)[:, start : start + count] for dtype, start, count in self._spans
        )
        return Fields(hidden, weights, integers[:, :-1], integers[:, -1])
