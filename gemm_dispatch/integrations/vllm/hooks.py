"""What the plug-in uses of vLLM, checked before any of it is used."""

from __future__ import annotations

from gemm_dispatch.integrations.engines.hooks import Hooks

_MOE = "vllm.model_executor.layers.fused_moe"
_METHOD = f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase"
_EXPERTS = f"{_MOE}.modular_kernel:FusedMoEExpertsModular"
_ROUTING = "topk_weights topk_ids"
_SHARED = "shared_experts shared_experts_input"
_OPTIONS = "activation global_num_experts expert_map"

_EXACTLY = {
    f"{_MOE}:RoutedExperts._get_quant_method": "prefix quant_config moe_config",
    f"{_MOE}:RoutedExperts._expert_routing_tables": "",
    f"{_METHOD}.apply": f"layer x {_ROUTING} {_SHARED}",
    f"{_METHOD}.process_weights_after_loading": "layer",
    f"{_METHOD}.get_fused_moe_quant_config": "layer",
    f"{_METHOD}.maybe_roundup_sizes": (
        "hidden_size intermediate_size_per_partition act_dtype moe_parallel_config"
    ),
    f"{_EXPERTS}.apply": (
        f"output hidden_states w1 w2 {_ROUTING} {_OPTIONS} a1q_scale a2_scale workspace13 "
        "workspace2 expert_tokens_meta apply_router_weight_on_input"
    ),
    f"{_EXPERTS}.workspace_shapes": (
        "M N K topk global_num_experts local_num_experts expert_tokens_meta activation"
    ),
    f"{_MOE}.modular_kernel:FusedMoEKernel.apply": (
        f"hidden_states w1 w2 {_ROUTING} {_OPTIONS} apply_router_weight_on_input {_SHARED}"
    ),
}
_AT_LEAST = {
    f"{_EXPERTS}.__init__": "moe_config quant_config max_num_tokens num_dispatchers",
    f"{_MOE}.all2all_utils:maybe_make_prepare_finalize": (
        "moe quant_config routing_tables allow_new_interface"
    ),
    f"{_MOE}.config:FusedMoEQuantConfig.make": "quant_dtype block_shape",
    f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEPModular": "",
    f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceDelegate": "",
    f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceNoOP": "",
    "vllm.config:get_current_vllm_config": "",
    "vllm.envs:compile_factors": "",
}
HOOKS = Hooks("vLLM", ("0.26", "0.36"), _EXACTLY, _AT_LEAST)
