"""A layer's steps as compiled kernels."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.launch import address, addresses
from gemm_dispatch.backends.native.shapes import (
    native_activation,
    native_choices,
    native_dtype,
    native_layout,
)
from gemm_dispatch.backends.steps.head_start import head_start
from gemm_dispatch.backends.steps.protocol import Order
from gemm_dispatch.backends.steps.quantize import quantize_rows
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import Array, Scaled


class CompiledSteps:
    """They are made and run with the problem's device current, and run on the current stream."""

    def __init__(
        self,
        problem: LayerProblem,
        *,
        gathers: bool = True,
        activates: bool = True,
        counts_valid: bool = False,
    ) -> None:
        card, rows, hidden = problem.device.handle.index, problem.rows, problem.hidden
        self._stream = functools.partial(torch._C._cuda_getCurrentRawStream, card)
        self._indices = functools.partial(
            torch.empty, dtype=torch.int32, device=problem.device.handle
        )
        self._weighs = problem.weighs_products or problem.weighs_inputs
        self._counts_valid = counts_valid
        self._experts, self._rows, self._hidden = problem.experts, rows, hidden
        module, choices, dtype = kernels(), native_choices(problem), native_dtype(problem.dtype)
        self._scratch_size = module.sort_scratch_bytes(choices) // torch.int32.itemsize
        self._sort = module.plan_sort(card, choices, module.HeadStart(*head_start(problem)))
        self._combine = module.plan_combine(
            card, dtype, choices, hidden, native_layout(problem.out)
        )
        if problem.multiplies and gathers:
            self._gather = module.plan_gather(card, dtype, rows, hidden, native_layout(problem.x))
        if problem.multiplies and activates:
            activation = native_activation(problem.activation)
            self._activate = module.plan_activate(
                card, dtype, rows, 1, problem.intermediate, activation
            )

    def sort(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None, w13: Array) -> Order:
        # The scratch lasts as long as the counts, since the next kernel may start beside the sort.
        counts = scratch = self._indices(self._scratch_size + self._experts)
        if self._scratch_size:
            counts = scratch[self._scratch_size :]
        row_tokens, pair_rows = self._indices(self._rows), self._indices(self._rows)
        row_weights = self._indices(self._rows, dtype=torch.float32) if self._weighs else None
        valid = self._indices(1) if self._counts_valid else None
        self._sort(
            self._stream(),
            ids.data_ptr(),
            weights.data_ptr(),
            address(expert_map),
            addresses(w13)[0],
            counts.data_ptr(),
            row_tokens.data_ptr(),
            pair_rows.data_ptr(),
            address(row_weights),
            address(valid),
            scratch.data_ptr(),
        )
        return Order(counts, row_tokens, pair_rows, row_weights, valid)

    def gather(self, hidden: Tensor, row_tokens: Tensor, weights: Tensor | None) -> Tensor:
        gathered = hidden.new_empty(size=(self._rows, self._hidden))
        inputs = hidden.data_ptr(), row_tokens.data_ptr(), address(weights)
        self._gather(self._stream(), *inputs, gathered.data_ptr())
        return gathered

    def activate(self, projected: Tensor, activated: Tensor) -> None:
        self._activate(self._stream(), projected.data_ptr(), 0, activated.data_ptr())

    def quantize(self, rows: Tensor, format: str, row_tokens: Tensor | None = None) -> Scaled:
        return quantize_rows(rows, format, row_tokens=row_tokens)

    def combine(self, rows: Tensor, weights: Tensor | None, pair_rows: Tensor, out: Tensor) -> None:
        self._combine(
            self._stream(), rows.data_ptr(), address(weights), pair_rows.data_ptr(), out.data_ptr()
        )
