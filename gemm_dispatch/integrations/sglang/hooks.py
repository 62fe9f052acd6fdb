"""What the plug-in uses of SGLang, checked before any of it is used."""

from __future__ import annotations

from gemm_dispatch.integrations.engines.hooks import Hooks

_MOE = "sglang.srt.layers.moe"
_LAYER = f"{_MOE}.fused_moe_triton.layer:FusedMoE"
_METHOD = "sglang.srt.layers.quantization.base_config:FusedMoEMethodBase"
_TOKENS = "hidden_states hidden_states_scale"
_ROUTING = "topk_ids topk_weights"

_EXACTLY = {
    f"{_LAYER}.__init__": """
        num_experts hidden_size intermediate_size layer_id top_k num_fused_shared_experts
        params_dtype reduce_results quant_config prefix activation apply_router_weight_on_input
        use_presharded_weights inplace no_combine routed_scaling_factor gemm1_alpha
        gemm1_clamp_limit swiglu_limit use_weight_loader_fused with_bias routing_method_type
        is_gated gate_up_interleaved
    """,
    f"{_LAYER}.run_moe_core": "dispatch_output",
    f"{_METHOD}.apply": "layer dispatch_output",
    f"{_METHOD}.process_weights_after_loading": "layer",
    f"{_MOE}.token_dispatcher:StandardDispatchOutput": (
        f"{_TOKENS} topk_output hidden_states_pre_quant"
    ),
    f"{_MOE}.token_dispatcher:DeepEPNormalDispatchOutput": (
        f"{_TOKENS} {_ROUTING} num_recv_tokens_per_expert"
    ),
    f"{_MOE}.token_dispatcher:DeepEPLLDispatchOutput": f"{_TOKENS} {_ROUTING} masked_m expected_m",
    f"{_MOE}.token_dispatcher:StandardCombineInput": "hidden_states",
    f"{_MOE}.token_dispatcher:DeepEPNormalCombineInput": f"hidden_states {_ROUTING}",
    f"{_MOE}.token_dispatcher:DeepEPLLCombineInput": f"hidden_states {_ROUTING}",
    "sglang.srt.model_loader.loader:DefaultModelLoader.load_weights_and_postprocess": (
        "model weights target_device"
    ),
}
_AT_LEAST = {
    f"{_LAYER}.weight_loader": "param",
    f"{_LAYER}.weight_loader_fused": "param",
    f"{_MOE}:get_moe_a2a_backend": "",
    f"{_MOE}:get_moe_runner_backend": "",
    "sglang.srt.runtime_context:get_server_args": "",
    "sglang.srt.server_args:ServerArgs.get_model_config": "",
}
HOOKS = Hooks("SGLang", ("0.5.17",), _EXACTLY, _AT_LEAST)
