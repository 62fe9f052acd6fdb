"""What replaces the repacking and the kernels of a vLLM method, whose loaders stay."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)

from gemm_dispatch import fused_moe
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.integrations.engines.schemes import Scheme
from gemm_dispatch.integrations.engines.weights import PROJECTIONS, Weights
from gemm_dispatch.integrations.vllm.activations import activation_of
from gemm_dispatch.integrations.vllm.eligibility import padded
from gemm_dispatch.integrations.vllm.experts import GemmDispatchExperts, GemmDispatchMaskedExperts


def take_over(method: Any, layer: Any, scheme: Scheme) -> None:
    method.__class__ = _with_our_kernels(method.__class__)
    method.scheme, method.weights = scheme, Weights(layer, scheme, "bias")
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
        return hidden, padded(inner, self.scheme)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """All that vLLM does with it is to choose what travels between ranks."""
        if self.scheme.travels_as_fp8:
            format = FORMATS["fp8_block"]
            block = [format.block_rows, *format.group_sizes]
            return FusedMoEQuantConfig.make(format.values_dtype, block_shape=block)
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        self.weights.prepare(self.moe.has_bias)
        for name in [name for name in layer._parameters if "g_idx" in name]:
            delattr(layer, name)  # act-order's, which is off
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
        ours = experts(self.weights, activation_of(layer), self.moe, config, **sizes)
        self.moe_kernel = FusedMoEKernel(carrier, ours)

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
        if type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular:
            # No token travels, and the modular kernel would only add a launch before and after.
            options = {"expert_map": layer.expert_map, "weights_on_input": weighs_input}
            return kernel.fused_experts.run(fused_moe, x, topk_weights, topk_ids, **options)
        return kernel.apply(
            x,
            *(self.weights.parts(name)[0] for name in PROJECTIONS),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=weighs_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
