"""A GEMM family whose variants are the extension's plans."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.backends.contract import GemmFamily, Kernel, V
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.backends.native.launch import (
    address,
    addresses,
    launcher,
    on_card,
    weights_addresses,
)
from gemm_dispatch.backends.native.shapes import native_shape
from gemm_dispatch.problem import Problem


class NativeGemm(GemmFamily[V]):
    reads_host_counts = False
    """Otherwise counts given on the host are uploaded first."""

    @abstractmethod
    def plan(self, problem: Problem, shape: Any, name: str) -> Any:
        """The extension's `Plan` for `problem`, whose `GemmShape` is `shape`."""

    def prepare(self, problem: Problem, name: str) -> Kernel:
        device = problem.device
        plan = on_card(device, self.plan)(problem, native_shape(problem), name)
        uploads = bool(problem.counts and problem.counts.on_host) and not self.reads_host_counts
        is_bare = not (problem.is_quantized or problem.weighs_rows)
        operands = "x w" if is_bare else "x x_scales w w_scales w_extra row_weights"
        launch = launcher(plan, device, f"{operands} bias counts out")
        card, current_card = device.handle.index, torch._C._cuda_getDevice

        def run(
            x: Any,
            w: Any,
            bias: Tensor | None,
            counts: Tensor | None,
            out: Tensor,
            row_weights: Tensor | None = None,
        ) -> None:
            if current_card() != card:  # in line, since one more call would show in its host time
                return on_card(device, run)(x, w, bias, counts, out, row_weights)
            if uploads and counts is not None:
                counts = _upload(counts, device.handle)
            if is_bare:
                launch(x.data_ptr(), w.data_ptr(), address(bias), address(counts), out.data_ptr())
            else:
                inputs = *addresses(x), *weights_addresses(w), address(row_weights)
                launch(*inputs, address(bias), address(counts), out.data_ptr())

        return run


def _upload(counts: Tensor, device: torch.device) -> Tensor:
    uploaded = torch.empty_like(counts, device=device)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    kernels().upload_counts(
        counts.data_ptr(), counts.numel(), uploaded.data_ptr(), device.index, stream
    )
    return uploaded
