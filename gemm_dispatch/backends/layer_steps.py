"""The steps around a layer's GEMMs, as compiled kernels and as torch ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.quantize import quantize_rows
from gemm_dispatch.backends.torch_rows import row_by_row
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import VECTOR_BYTES, Array, dtype_name
from gemm_dispatch.quant import codec


class Order(NamedTuple):
    """A chunk's pairs, as rows sorted by expert."""

    counts: Tensor
    row_tokens: Tensor
    pair_rows: Tensor
    """-1 for an invalid pair."""
    row_weights: Tensor | None
    """In fp32, if the layer weighs its products."""


def native_choices(problem: LayerProblem) -> Any:
    """The extension's `ChoicesShape`."""
    choices = problem.choices
    return kernels().ChoicesShape(
        tokens=problem.tokens,
        top_k=problem.top_k,
        experts=problem.experts,
        ids=choices.ids_strides,
        weights=choices.weights_strides,
        ids_are_int64=choices.ids_dtype == torch.int64,
        weights_dtype=getattr(kernels().DType, dtype_name(choices.weights_dtype)),
        has_map=choices.map_dtype is not None,
        map_is_int64=choices.map_dtype == torch.int64,
        map_size=choices.map_size,
        map_stride=choices.map_stride,
    )


class NativeSteps:
    """Runs on the current stream. The problem's device must be the current one."""

    ONE_LAUNCH_PAIRS = 2048

    def __init__(self, problem: LayerProblem) -> None:
        card, rows, hidden = problem.device.handle.index, problem.rows, problem.hidden
        self._stream = functools.partial(torch._C._cuda_getCurrentRawStream, card)
        self._indices = functools.partial(
            torch.empty, dtype=torch.int32, device=problem.device.handle
        )
        self._weighs = problem.weighs_products
        self._experts, self._rows, self._hidden = problem.experts, rows, hidden
        module, choices = kernels(), native_choices(problem)
        dtype = getattr(module.DType, dtype_name(problem.dtype))
        activation = getattr(module.Activation, problem.activation.name)
        x, out = (
            module.TokenLayout(array.row, array.col, array.alignment == VECTOR_BYTES)
            for array in (problem.x, problem.out)
        )
        self._scratch_size = module.sort_scratch_bytes(choices) // torch.int32.itemsize
        with torch.cuda.device(card):
            self._sort = module.plan_sort(card, choices)
            self._combine = module.plan_combine(card, dtype, choices, hidden, out)
            if problem.multiplies:
                self._gather = module.plan_gather(card, dtype, rows, hidden, x)
                self._activate = module.plan_activate(
                    card, dtype, rows, problem.intermediate, activation
                )

    def sort(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> Order:
        counts = self._indices(self._experts)
        row_tokens, pair_rows = self._indices(self._rows), self._indices(self._rows)
        row_weights = self._indices(self._rows, dtype=torch.float32) if self._weighs else None
        scratch = self._indices(self._scratch_size) if self._scratch_size else None
        self._sort(
            self._stream(),
            ids.data_ptr(),
            weights.data_ptr(),
            0 if expert_map is None else expert_map.data_ptr(),
            counts.data_ptr(),
            row_tokens.data_ptr(),
            pair_rows.data_ptr(),
            0 if row_weights is None else row_weights.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
        )
        return Order(counts, row_tokens, pair_rows, row_weights)

    def gather(self, hidden: Tensor, row_tokens: Tensor) -> Tensor:
        gathered = hidden.new_empty(size=(self._rows, self._hidden))
        self._gather(self._stream(), hidden.data_ptr(), row_tokens.data_ptr(), gathered.data_ptr())
        return gathered

    def activate(self, projected: Tensor, activated: Tensor) -> None:
        self._activate(self._stream(), projected.data_ptr(), activated.data_ptr())

    def quantize(self, rows: Tensor, format: str | None) -> Array:
        return quantize_rows(rows, format) if format else rows

    def combine(self, rows: Tensor, weights: Tensor | None, pair_rows: Tensor, out: Tensor) -> None:
        self._combine(
            self._stream(),
            rows.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            pair_rows.data_ptr(),
            out.data_ptr(),
        )


def _gated(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def activate(projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, dim=1)
        return function(gate) * up

    return activate


def _swiglu_oai(projected: Tensor, alpha: float = 1.702, limit: float = 7) -> Tensor:
    gate, up = projected[:, ::2].clamp(max=limit), projected[:, 1::2].clamp(-limit, limit)
    return (up + 1) * gate * torch.sigmoid(alpha * gate)


TORCH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": _gated(functional.silu),
    "gelu": _gated(functional.gelu),
    "gelu_tanh": _gated(lambda gate: functional.gelu(gate, approximate="tanh")),
    "relu2": lambda projected: projected.relu().square(),
    "swiglu_oai": _swiglu_oai,
}


class TorchSteps:
    def __init__(self, problem: LayerProblem) -> None:
        self._experts, self._top_k = problem.experts, problem.top_k
        self._activation = TORCH_ACTIVATIONS[problem.activation.name]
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
        wide = projected.to(self._wide)
        if self._is_invariant:  # a processor's vector and scalar exponentials differ
            activated.copy_(row_by_row(lambda row: self._activation(row[None])[0], wide))
        else:
            activated.copy_(self._activation(wide))

    def quantize(self, rows: Tensor, format: str | None) -> Array:
        return codec.quantize_rows(rows, format) if format else rows

    def combine(self, rows: Tensor, weights: Tensor | None, pair_rows: Tensor, out: Tensor) -> None:
        total = out.new_zeros(out.shape, dtype=self._wide)
        for slot, row in enumerate(pair_rows.view(-1, self._top_k).T):
            weighted = rows[row].to(self._wide) * (1 if weights is None else weights[:, slot, None])
            total += weighted.where(row[:, None] >= 0, 0)
        out.copy_(total)


def _limited(ids: Tensor, count: int) -> Tensor:
    """Replaces every id outside `[0, count)` with `count`."""
    return ids.where((ids >= 0) & (ids < count), count)
