"""The expert layer's steps in plain torch, for the reference and for the baseline."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def sort_choices(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's expert and flat index in `ids`, and where each expert's rows end."""
    row_experts, order = ids.flatten().sort()
    each = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    return row_experts, order, torch.searchsorted(row_experts, each, right=True, out_int32=True)


def activate(product: Tensor, gating: str) -> Tensor:
    """The activation that stands for its class: relu2, swiglu_oai or silu."""
    if gating == "none":
        return product.relu().square()
    if gating == "interleaved":
        gate, up = product[:, ::2].clamp(max=7), product[:, 1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)
    gate, up = product.chunk(2, dim=1)
    return functional.silu(gate) * up
