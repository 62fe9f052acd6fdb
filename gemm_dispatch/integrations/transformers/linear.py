"""Stands in for an `nn.Linear` whose weights a checkpoint holds quantised."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from gemm_dispatch.integrations.transformers import packed
from gemm_dispatch.ops.linear import linear


class PackedLinear(nn.Module):
    """Its weights come from `packed.reserve`, under the name `packed.LINEAR`."""

    _is_hf_initialized = True

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = plain.in_features, plain.out_features
        self.bias = plain.bias
        # It follows the model's casts, which the packed weights do not.
        self.like: Tensor
        self.register_buffer("like", torch.empty(0, dtype=plain.weight.dtype), persistent=False)
        self.register_load_state_dict_pre_hook(packed.require_same_format)  # type: ignore[no-untyped-call, unused-ignore]

    @property
    def weight(self) -> Tensor:
        """A plain copy, for the few models that read a layer's weights instead of calling it."""
        return packed.held(self, packed.LINEAR, self.like.dtype).dequantize()

    def forward(self, x: Tensor) -> Tensor:
        dtype = packed.working_dtype(x)
        bias: Any = self.bias if self.bias is None else self.bias.to(dtype)
        return linear(x.to(dtype), packed.held(self, packed.LINEAR, dtype), bias)

    def extra_repr(self) -> str:
        format, group_size, n, k = packed.layout_of(self, packed.LINEAR)
        return f"{k}, {n}, {packed.described(format, group_size)}"
