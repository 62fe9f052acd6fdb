"""The steps around a layer's GEMMs."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from gemm_dispatch.problem import Array, Scaled


class Order(NamedTuple):
    """A chunk's pairs, as rows sorted by expert."""

    counts: Tensor
    row_tokens: Tensor
    pair_rows: Tensor
    """-1 for an invalid pair."""
    row_weights: Tensor | None
    """In fp32, if a GEMM or the gather applies the routing weights."""
    valid: Tensor | None = None
    """`[1]`: how many of the pairs are, if a later step is to skip the others."""


class Steps(Protocol):
    """All but the GEMMs, for one chunk. A pair is one of a token's choices."""

    def sort(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None, w13: Array) -> Order:
        """Orders the pairs stably by expert, the invalid ones last. It may prefetch `w13`."""

    def gather(self, hidden: Tensor, row_tokens: Tensor, weights: Tensor | None) -> Tensor:
        """Each row is its token times any weight."""

    def activate(self, projected: Tensor, activated: Tensor) -> None: ...

    def quantize(self, rows: Tensor, format: str, row_tokens: Tensor | None = None) -> Scaled:
        """Of `rows`, or of `rows[row_tokens]`."""

    def combine(self, rows: Tensor, weights: Tensor | None, pair_rows: Tensor, out: Tensor) -> None:
        """Sums each token's rows, times any weights, in fp32 and in the order of its choices."""
