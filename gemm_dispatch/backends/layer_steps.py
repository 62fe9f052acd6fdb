"""The steps around a layer's GEMMs, as compiled kernels and as torch ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import VECTOR_BYTES, dtype_name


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
        self._card, self._stream = problem.device.handle.index, torch._C._cuda_getCurrentRawStream
        self._experts, self._rows, self._hidden = problem.experts, problem.rows, problem.hidden
        self._indices: dict[str, Any] = {"dtype": torch.int32, "device": problem.device.handle}
        module, choices = kernels(), native_choices(problem)
        dtype = getattr(module.DType, dtype_name(problem.dtype))
        activation = getattr(module.Activation, problem.activation.name)
        x, out = ((o.strides, o.alignment == VECTOR_BYTES) for o in (problem.x, problem.out))
        with torch.cuda.device(self._card):
            self._sort = module.Sort(self._card, choices)
            self._gather = module.Gather(self._card, dtype, problem.rows, problem.hidden, *x)
            self._activate = module.Activate(
                self._card, dtype, problem.rows, problem.intermediate, activation
            )
            self._combine = module.Combine(self._card, dtype, choices, problem.hidden, *out)
        self._scratch_size = self._sort.scratch_bytes // torch.int32.itemsize

    def sort(self, ids: Tensor, expert_map: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        counts = torch.empty(self._experts, **self._indices)
        row_tokens = torch.empty(self._rows, **self._indices)
        pair_rows = torch.empty(self._rows, **self._indices)
        scratch = torch.empty(self._scratch_size, **self._indices) if self._scratch_size else None
        self._sort.launch(
            self._card,
            self._stream(self._card),
            ids.data_ptr(),
            0 if expert_map is None else expert_map.data_ptr(),
            counts.data_ptr(),
            row_tokens.data_ptr(),
            pair_rows.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
        )
        return counts, row_tokens, pair_rows

    def gather(self, hidden: Tensor, row_tokens: Tensor) -> Tensor:
        gathered = hidden.new_empty(size=(self._rows, self._hidden))
        addresses = hidden.data_ptr(), row_tokens.data_ptr(), gathered.data_ptr()
        self._gather.launch(self._card, self._stream(self._card), *addresses)
        return gathered

    def activate(self, projected: Tensor, activated: Tensor) -> None:
        addresses = projected.data_ptr(), activated.data_ptr()
        self._activate.launch(self._card, self._stream(self._card), *addresses)

    def combine(self, rows: Tensor, weights: Tensor, pair_rows: Tensor, out: Tensor) -> None:
        addresses = rows.data_ptr(), weights.data_ptr(), pair_rows.data_ptr(), out.data_ptr()
        self._combine.launch(self._card, self._stream(self._card), *addresses)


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
        self._wide = torch.promote_types(problem.dtype, torch.float32)

    def sort(self, ids: Tensor, expert_map: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        experts = ids.flatten().long()
        if expert_map is not None:
            padded_map = functional.pad(expert_map.long(), (0, 1), value=-1)
            experts = padded_map[_limited(experts, len(expert_map))]
        experts = _limited(experts, self._experts)
        order = experts.argsort(stable=True)
        counts = experts.bincount(minlength=self._experts + 1)[:-1]
        pair_rows = order.argsort().where(experts < self._experts, -1)
        return counts.int(), (order // self._top_k).int(), pair_rows.int()

    def gather(self, hidden: Tensor, row_tokens: Tensor) -> Tensor:
        return hidden.index_select(0, row_tokens).contiguous()

    def activate(self, projected: Tensor, activated: Tensor) -> None:
        activated.copy_(self._activation(projected.to(self._wide)))

    def combine(self, rows: Tensor, weights: Tensor, pair_rows: Tensor, out: Tensor) -> None:
        total = out.new_zeros(out.shape, dtype=self._wide)
        for row, weight in zip(pair_rows.view(-1, self._top_k).T, weights.T, strict=True):
            weighted = rows[row].to(self._wide) * weight[:, None]
            total += weighted.where(row[:, None] >= 0, 0)
        out.copy_(total)


def _limited(ids: Tensor, count: int) -> Tensor:
    """Replaces every id outside `[0, count)` with `count`."""
    return ids.where((ids >= 0) & (ids < count), count)
