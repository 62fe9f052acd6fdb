"""Seeded expert choices and counts, as a top-k router gives them."""

from __future__ import annotations

import torch
from torch import Tensor

ZIPF_EXPONENTS = {"uniform": 0.0, "skewed": 1.0}
"""By routing: the r-th most popular expert is picked in proportion to `r ** -exponent`."""


def sample_ids(
    routing: str,
    tokens: int,
    experts: int,
    top_k: int,
    *,
    samples: int = 1,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Tensor:
    """`[samples, tokens, top_k]` int64 choices, distinct within a token if there are enough.

    Each sample has its own favourite experts, as each layer of a model does.
    """
    generator = torch.Generator(device).manual_seed(seed)
    ranks = torch.rand(samples, experts, generator=generator, device=device).argsort() + 1
    popularity = ranks.float() ** -ZIPF_EXPONENTS[routing]
    if top_k == 1 or top_k > experts:  # independent picks need no [tokens, experts] array
        picks = torch.multinomial(popularity, tokens * top_k, replacement=True, generator=generator)
    else:
        per_token = popularity.repeat_interleave(tokens, dim=0)
        picks = torch.multinomial(per_token, top_k, generator=generator)
    return picks.reshape(samples, tokens, top_k)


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
    """`[samples, experts]` int32 counts of the first `rows` choices of `sample_ids`."""
    tokens = -(-rows // top_k)
    ids = sample_ids(routing, tokens, experts, top_k, samples=samples, seed=seed, device=device)
    picks = ids.flatten(1)[:, :rows]
    counts = torch.zeros(samples, experts, dtype=torch.int32, device=device)
    return counts.scatter_add_(1, picks, torch.ones_like(picks, dtype=torch.int32))


def lopsided_ids(tokens: int, experts: int, top_k: int) -> Tensor:
    """`[1, tokens, top_k]` choices: each expert once, and all the rest to the first `top_k`."""
    slots = torch.arange(tokens * top_k)
    return slots.where(slots < experts, slots % min(top_k, experts)).view(1, tokens, top_k)


def lopsided_counts(rows: int, experts: int) -> Tensor:
    """`[1, experts]` counts for `rows >= experts`: one row each, and all the rest to the first."""
    return torch.tensor([[rows - experts + 1] + [1] * (experts - 1)], dtype=torch.int32)
