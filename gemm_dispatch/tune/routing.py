"""Seeded expert counts, as a top-k router gives them."""

from __future__ import annotations

import torch
from torch import Tensor

ZIPF_EXPONENTS = {"uniform": 0.0, "skewed": 1.0}
"""By routing: the r-th most popular expert is picked in proportion to `r ** -exponent`."""


def sample_counts(
    routing: str,
    rows: int,
    experts: int,
    top_k: int,
    *,
    samples: int = 1,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Tensor:
    """`[samples, experts]` int32 counts that sum to `rows`; a token picks `top_k` distinct experts.

    Each sample has its own favourite experts, as each layer of a model does.
    """
    generator = torch.Generator(device).manual_seed(seed)
    ranks = torch.rand(samples, experts, generator=generator, device=device).argsort() + 1
    popularity = ranks.float() ** -ZIPF_EXPONENTS[routing]
    if top_k == 1:  # independent picks need no [tokens, experts] array
        picks = torch.multinomial(popularity, rows, replacement=True, generator=generator)
    else:
        per_token = popularity.repeat_interleave(-(-rows // top_k), dim=0)
        picks = torch.multinomial(per_token, top_k, generator=generator)
        picks = picks.reshape(samples, -1)[:, :rows]
    counts = torch.zeros(samples, experts, dtype=torch.int32, device=device)
    return counts.scatter_add_(1, picks, torch.ones_like(picks, dtype=torch.int32))


def lopsided_counts(rows: int, experts: int) -> Tensor:
    """`[1, experts]` counts for `rows >= experts`: one row each, and all the rest to the first."""
    return torch.tensor([[rows - experts + 1] + [1] * (experts - 1)], dtype=torch.int32)
