"""What replaces the repacking and the kernels of a vLLM method, whose loaders stay."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)

from gemm_dispatch import fused_moe
from gemm_dispatch.formats import blocks
from gemm_dispatch.integrations.vllm.experts import GemmDispatchExperts, GemmDispatchMaskedExperts
from gemm_dispatch.integrations.vllm.schemes import Scheme
from gemm_dispatch.integrations.vllm.weights import Weights

_MXFP4_GROUP = 32


def take_over(method: Any, layer: Any, scheme: Scheme) -> None:
    method.__class__ = _with_our_kernels(method.__class__)
    method.scheme, method.weights = scheme, Weights(layer, scheme)
    method.experts_cls, method.supports_pre_processed_weights = GemmDispatchExperts, False


@functools.cache
def _with_our_kernels(base: type) -> type:
    return type(base.__name__, (OurKernels, base), {})  # vLLM's loaders go by that name


class OurKernels(FusedMoEMethodBase):
    moe_kernel: Any
    scheme: Scheme
    weights: Weights

    supports_eplb = True
    is_monolithic = skip_forward_padding = has_unpadded_output = accepts_quantized_input = False

    def maybe_roundup_sizes(self, *arguments: Any, **named: Any) -> tuple[int, int]:
        """Without the padding that vLLM's own kernels need."""
        hidden, inner = FusedMoEMethodBase.maybe_roundup_sizes(self, *arguments, **named)
        if self.scheme.format == "mxfp4":  # shards are cut between groups
            inner = _MXFP4_GROUP * blocks(inner, _MXFP4_GROUP)
        return hidden, inner

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """All that vLLM does with it is to choose what travels between ranks."""
        if self.scheme.format == "fp8_block":
            return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        self.weights.prepare()
        if self.moe_kernel is not None:  # a reload
            return
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        carrier = maybe_make_prepare_finalize(
            self.moe, config, layer._expert_routing_tables(), allow_new_interface=True
        )
        experts, sizes = GemmDispatchExperts, {}
        if carrier.activation_format == GemmDispatchMaskedExperts.activation_format():
            experts = GemmDispatchMaskedExperts
            sizes["max_num_tokens"] = carrier.max_num_tokens_per_rank()
            sizes["num_dispatchers"] = carrier.num_dispatchers()
        self.moe_kernel = FusedMoEKernel(carrier, experts(self.weights, self.moe, config, **sizes))

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        kernel, weighs_input = self.moe_kernel, layer.apply_router_weight_on_input
        if type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular and not weighs_input:
            # No token travels, and the modular kernel would only add a launch before and after.
            run = kernel.fused_experts.run
            return run(fused_moe, x, topk_weights, topk_ids, expert_map=layer.expert_map)
        return kernel.apply(
            x,
            *self.weights.values(),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=weighs_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
