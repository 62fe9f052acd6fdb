"""A layer's steps in torch's ops."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from gemm_dispatch.activations import Activation
from gemm_dispatch.backends.steps.protocol import Order
from gemm_dispatch.backends.steps.quantize import quantize_in_torch
from gemm_dispatch.backends.steps.row_by_row import row_by_row
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import Array, Scaled


def activate(activation: Activation, projected: Tensor) -> Tensor:
    if activation.gating == "none":
        return projected.relu().square()
    is_halved = activation.gating == "halves"
    gate, up = projected.chunk(2, dim=1) if is_halved else (projected[:, ::2], projected[:, 1::2])
    clamp = _soft_clamp if activation.function == "situ" else _hard_clamp
    up = clamp(up, activation.up_limit or math.inf)
    return _gated(activation, gate) * (up + activation.offset if activation.offset else up)


def _gated(activation: Activation, gate: Tensor) -> Tensor:
    function, alpha, limit = activation.function, activation.alpha, activation.limit
    if function == "situ":
        return _soft_clamp(gate, limit) * torch.sigmoid(alpha * gate)
    if function != "silu_then_clamp":
        gate = _at_most(gate, limit)
    if function in ("gelu", "gelu_tanh"):
        return functional.gelu(gate, approximate="none" if function == "gelu" else "tanh")
    silu = functional.silu(gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate)
    return _at_most(silu, limit) if function == "silu_then_clamp" else silu


def _at_most(values: Tensor, limit: float) -> Tensor:
    return values.clamp(max=limit) if limit < math.inf else values


def _hard_clamp(values: Tensor, limit: float) -> Tensor:
    return values.clamp(-limit, limit) if limit < math.inf else values


def _soft_clamp(values: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(values / limit) if limit < math.inf else values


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
        self._weighs = problem.weighs_products or problem.weighs_inputs
        self._is_invariant = problem.batch_invariant
        self._wide = torch.promote_types(problem.dtype, torch.float32)

    def sort(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None, w13: Array) -> Order:
        experts = ids.flatten().long()
        if expert_map is not None:
            padded_map = functional.pad(expert_map.long(), (0, 1), value=-1)
            experts = padded_map[_limited(experts, len(expert_map))]
        experts = _limited(experts, self._experts)
        order = experts.argsort(stable=True)
        counts = experts.new_zeros(self._experts + 1)  # `bincount` would synchronise
        counts = counts.scatter_add_(0, experts, torch.ones_like(experts))[:-1]
        pair_rows = order.argsort().where(experts < self._experts, -1)
        row_weights = weights.flatten()[order].to(self._wide) if self._weighs else None
        return Order(counts.int(), (order // self._top_k).int(), pair_rows.int(), row_weights)

    def gather(self, hidden: Tensor, row_tokens: Tensor, weights: Tensor | None) -> Tensor:
        rows = hidden.index_select(0, row_tokens).contiguous()
        return rows if weights is None else rows.mul_(weights[:, None])

    def activate(self, projected: Tensor, activated: Tensor) -> None:
        activated.copy_(activate_widely(self._activation, projected, self._is_invariant))

    def quantize(self, rows: Tensor, format: str, row_tokens: Tensor | None = None) -> Scaled:
        return quantize_in_torch(rows, format, row_tokens=row_tokens)

    def combine(self, rows: Tensor, weights: Tensor | None, pair_rows: Tensor, out: Tensor) -> None:
        total = out.new_zeros(out.shape, dtype=self._wide)
        for slot, row in enumerate(pair_rows.view(-1, self._top_k).T):
            weighted = rows[row].to(self._wide) * (1 if weights is None else weights[:, slot, None])
            total += weighted.where(row[:, None] >= 0, 0)
        out.copy_(total)


def _limited(ids: Tensor, count: int) -> Tensor:
    """Replaces every id outside `[0, count)` with `count`."""
    return ids.where((ids >= 0) & (ids < count), count)
