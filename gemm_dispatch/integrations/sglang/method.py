"""What replaces the repacking and the kernels of an SGLang method, whose loaders stay."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLCombineInput,
    DeepEPLLDispatchOutput,
    DeepEPNormalCombineInput,
    DeepEPNormalDispatchOutput,
    StandardCombineInput,
)
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_server_args
from torch import Tensor

from gemm_dispatch import batch_invariant, fused_moe, masked_moe
from gemm_dispatch.integrations.engines.schemes import Scheme
from gemm_dispatch.integrations.engines.weights import Weights
from gemm_dispatch.integrations.sglang.eligibility import activation_of
from gemm_dispatch.integrations.sglang.reloads import Reloads


def take_over(layer: Any, scheme: Scheme) -> None:
    method = layer.quant_method
    method.__class__ = _with_our_kernels(method.__class__)
    method.start(layer, scheme)


@functools.cache
def _with_our_kernels(base: type) -> type:
    return type(base.__name__, (OurKernels, base), {})  # SGLang's loaders go by that name


def _release_unused(layer: Any, scheme: Scheme) -> None:
    for name, parameter in layer.named_parameters():
        if "g_idx" in name or "swizzled" in name:  # act-order's, which is off; and FlashInfer's
            parameter.data = parameter.new_empty(layer.num_local_experts, 0)
    if (size := scheme.weights and scheme.weights.group_size) and scheme.is_packed:
        scales = getattr(layer, f"w2_{scheme.names[1]}")
        if getattr(scales, "is_transposed", False):  # it may have room for all ranks' groups
            scales.data = scales[:, : layer.intermediate_size_per_partition // size].contiguous()


class OurKernels(FusedMoEMethodBase):
    def start(self, layer: Any, scheme: Scheme) -> None:
        is_invariant = get_server_args().enable_deterministic_inference
        _release_unused(layer, scheme)
        self.weights = Weights(layer, scheme, "weight_bias")
        self.reloads = Reloads(layer, self.weights)
        self._activation = activation_of(layer.moe_runner_config)
        self._mode = batch_invariant if is_invariant else contextlib.nullcontext

    def process_weights_after_loading(self, layer: Any) -> None:
        self.reloads.finish()
        self.operands = self.weights.operands()
        layer.dispatcher.set_quant_config({})  # DeepEP needs one, and then sends FP8

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        given = dispatch_output
        if not isinstance(given, DeepEPLLDispatchOutput | DeepEPNormalDispatchOutput):
            return StandardCombineInput(self._whole(layer, given.hidden_states, given.topk_output))
        hidden = self.weights.received(given.hidden_states, given.hidden_states_scale)
        # After an all-to-all, the model itself applies `routed_scaling_factor`.
        ids, weights = given.topk_ids, given.topk_weights
        if isinstance(given, DeepEPNormalDispatchOutput):
            return DeepEPNormalCombineInput(self.run(fused_moe, hidden, weights, ids), ids, weights)
        rows = self.run(masked_moe, hidden, given.masked_m, expected_rows=given.expected_m)
        return DeepEPLLCombineInput(rows, ids, weights)

    def _whole(self, layer: Any, hidden: Tensor, routing: Any) -> Tensor:
        config, weights, ids = layer.moe_runner_config, routing.topk_weights, routing.topk_ids
        # SGLang's 4-bit kernels never work in place, and a model may count on that.
        out = hidden if config.inplace and not self.weights.scheme.is_packed else None
        on_input, factor = config.apply_router_weight_on_input, config.routed_scaling_factor
        is_scaled = factor not in (None, 1)
        if is_scaled and not on_input:
            weights = weights * factor
        out = self.run(fused_moe, hidden, weights, ids, out=out, weights_on_input=on_input)
        return out.mul_(factor) if is_scaled and on_input else out

    def run(self, op: Any, hidden: Any, *routing: Tensor, **options: Any) -> Tensor:
        w13, w2, biases = self.operands
        with self._mode():
            return op(hidden, w13, w2, *routing, activation=self._activation, **biases, **options)  # type: ignore[no-any-return]
