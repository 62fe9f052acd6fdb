"""Keeps a rank's part of a token within fp16's range, if each term and the whole sum are."""

from __future__ import annotations

import torch
from torch import Tensor


def headroom(ids: Tensor, start: Tensor | int, end: Tensor | int) -> Tensor:
    """`[..., tokens, 1]`: the power of two that divides the part of experts `start` to `end`.

    A part is n terms, and also the whole sum less k - n terms, so the smaller of n and k - n + 1
    is enough. Any more would cost the smallest results their bits for nothing.
    """
    held, top_k = ((ids >= start) & (ids < end)).sum(-1, keepdim=True), ids.shape[-1]
    divisor, power = torch.ones_like(held, dtype=torch.float32), 1
    while 2 * power < top_k:
        divisor.masked_fill_((held > power) & (held <= top_k - power), 2 * power)
        power *= 2
    return divisor
