"""The steps around a layer's GEMMs."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from gemm_dispatch.problem import Array


class Order(NamedTuple):
    """A chunk's pairs, as rows sorted by expert."""

    counts: Tensor
    row_tokens: Tensor
    pair_rows: Tensor
    """-1 for an invalid pair."""
    row_weights: Tensor | None
    """In fp32, if the layer weighs its products."""


class Steps(Protocol):
    """All but the GEMMs, for one chunk. A pair is one of a token's choices."""

    def sort(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> Order:
        """Orders the pairs stably by expert, the invalid ones last."""

    def gather(self, hidden: Tensor, row_tokens: Tensor) -> Tensor: ...

    def activate(self, projected: Tensor, activated: Tensor) -> None: ...

    def quantize(self, rows: Tensor, format: str | None) -> Array:
        """`rows` themselves if there is no format."""

    def combine(self, rows: Tensor, weights: Tensor | None, pair_rows: Tensor, out: Tensor) -> None:
        """Sums each token's rows, times any weights, in fp32 and in the order of its choices."""
