"""A layer's steps in torch's ops."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from gemm_dispatch.backends.steps.protocol import Order
from gemm_dispatch.backends.steps.quantize import quantize_in_torch
from gemm_dispatch.backends.steps.row_by_row import row_by_row
from gemm_dispatch.layer_problem import Activation, LayerProblem
from gemm_dispatch.problem import Array


def activate(activation: Activation, projected: Tensor) -> Tensor:
    if activation.gating == "none":
        return projected.relu().square()
    is_halved = activation.gating == "halves"
    gate, up = projected.chunk(2, dim=1) if is_halved else (projected[:, ::2], projected[:, 1::2])
    if (limit := activation.limit) < math.inf:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.offset:
        up = up + activation.offset
    if activation.function != "silu":
        return (
            functional.gelu(gate, approximate="none" if activation.function == "gelu" else "tanh")
            * up
        )
    if activation.alpha == 1:
        return functional.silu(gate) * up
    return up * gate * torch.sigmoid(activation.alpha * gate)


def activate_widely(activation: Activation, projected: Tensor, is_invariant: bool) -> Tensor:
    """In at least fp32."""
    wide = projected.to(torch.promote_types(projected.dtype, torch.float32))
    if is_invariant:  # a processor's vector and scalar exponentials differ
        return row_by_row(lambda row: activate(activation, row[None])[0], wide)
    return activate(activation, wide)


class TorchSteps:
    def __init__(self, problem: LayerProblem) -> None:
        self._experts, self._top_k = problem.experts, problem.top_k
        self._activation = problem.activation
        self._weighs = problem.weighs_products
        self._is_invariant = problem.batch_invariant
        self._wide = torch.promote_types(problem.dtype, torch.float32)

    def sort(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> Order:
        experts = ids.flatten().long()
        if expert_map is not None:
            padded_map = functional.pad(expert_map.long(), (0, 1), value=-1)
            experts = padded_map[_limited(experts, len(expert_map))]
        experts = _limited(experts, self._experts)
        order = experts.argsort(stable=True)
        counts = experts.new_zeros(self._experts + 1)  # `bincount` would synchronise
        counts = counts.scatter_add_(0, experts, torch.ones_like(experts))[:-1]
        pair_rows = order.argsort().where(experts < self._experts, -1)
        row_weights = weights.flatten()[order].float() if self._weighs else None
        return Order(counts.int(), (order // self._top_k).int(), pair_rows.int(), row_weights)

    def gather(self, hidden: Tensor, row_tokens: Tensor) -> Tensor:
        return hidden.index_select(0, row_tokens).contiguous()

    def activate(self, projected: Tensor, activated: Tensor) -> None:
        activated.copy_(activate_widely(self._activation, projected, self._is_invariant))

    def quantize(self, rows: Tensor, format: str | None) -> Array:
        return quantize_in_torch(rows, format) if format else rows

    def combine(self, rows: Tensor, weights: Tensor | None, pair_rows: Tensor, out: Tensor) -> None:
        total = out.new_zeros(out.shape, dtype=self._wide)
        for slot, row in enumerate(pair_rows.view(-1, self._top_k).T):
            weighted = rows[row].to(self._wide) * (1 if weights is None else weights[:, slot, None])
            total += weighted.where(row[:, None] >= 0, 0)
        out.copy_(total)


def _limited(ids: Tensor, count: int) -> Tensor:
    """Replaces every id outside `[0, count)` with `count`."""
    return ids.where((ids >= 0) & (ids < count), count)
