"""Our layers as vLLM's modular experts, which its all-to-all back ends carry tokens to."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from gemm_dispatch import Activation, batch_invariant, fused_moe, masked_moe
from gemm_dispatch.integrations.engines.weights import Weights

Shape = tuple[int, ...]


class _Experts(FusedMoEExpertsModular):
    # vLLM's oracles ask these, and never meet this class: eligibility.py has decided.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_quant_scheme = _supports_activation = staticmethod(lambda *_: True)
    _supports_parallel_config = _supports_batch_invariance = staticmethod(lambda *_: True)

    def __init__(
        self, weights: Weights, activation: Activation, *configs: Any, **sizes: int
    ) -> None:
        super().__init__(*configs, **sizes)
        self._weights, self._activation = weights, activation
        self._mode = batch_invariant if envs.VLLM_BATCH_INVARIANT else contextlib.nullcontext

    def run(self, op: Any, hidden: Any, *routing: Tensor, **options: Any) -> Tensor:
        w13, w2, biases = self._weights.operands()
        with self._mode():
            return op(hidden, w13, w2, *routing, activation=self._activation, **biases, **options)  # type: ignore[no-any-return]


class GemmDispatchExperts(_Experts):
    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[Shape, Shape, Shape]:
        return (0,), (0,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        hidden = self._weights.received(hidden_states, a1q_scale)
        # If so, the all-to-all has applied them.
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        self.run(fused_moe, hidden, weights, topk_ids, expert_map=expert_map, out=output)


class GemmDispatchMaskedExperts(_Experts):
    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[Shape, Shape, Shape]:
        return (0,), (0,), (self.moe_config.num_local_experts, M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        topk_ids: Tensor,
        global_num_experts: int,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        hidden = self._weights.received(hidden_states, a1q_scale)
        # If every rank sends as many tokens as this one.
        rows = topk_ids.numel() * self.num_dispatchers * len(output) // global_num_experts
        counts = expert_tokens_meta.expert_num_tokens
        self.run(masked_moe, hidden, counts, expected_rows=rows, out=output)
