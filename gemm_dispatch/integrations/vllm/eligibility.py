"""Whether we can run a layer exactly as it is specified."""

from __future__ import annotations

from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config

from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.integrations.engines.eligibility import require_defaults, require_kernels
from gemm_dispatch.integrations.engines.schemes import Scheme, Unsupported
from gemm_dispatch.integrations.vllm.activations import activation_of

_LAYER_CLASSES = "RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"
"""Those that differ only in how they load."""
_ALL_TO_ALLS = (
    "naive",
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "nixl_ep",
    "mooncake_ep",
)
_HANDLED_FIELDS = frozenset(
    """
    num_experts experts_per_token num_local_experts num_logical_experts device in_dtype has_bias
    hidden_dim hidden_dim_unpadded intermediate_size intermediate_size_per_partition
    intermediate_size_per_partition_unpadded activation swiglu_limit swiglu_alpha swiglu_beta
    activation_situ_beta activation_situ_linear_beta
    moe_parallel_config elastic_ep_max_dp_size max_num_tokens max_capture_size
    routing_method router_logits_dtype has_hash_routing shared_expert_prefix skip_final_all_reduce
    require_decomposed_backend require_partial_expert_execution require_routing_replay_capture
    """.split()  # noqa: SIM905
)
"""Of `FusedMoEConfig`: we honour them, or vLLM does around us. Any other must have its default."""


def padded(inner: int, scheme: Scheme) -> int:
    """gpt-oss's loader cuts shards between groups."""
    is_mxfp4 = scheme.format and FORMATS[scheme.format].published_name == "mxfp4"
    (multiple,) = FORMATS["mxfp4"].group_sizes if is_mxfp4 else (1,)
    return multiple * blocks(inner, multiple)


def require_supported(layer: Any, scheme: Scheme) -> None:
    config = layer.moe_config
    if type(layer).__name__ not in _LAYER_CLASSES:
        raise Unsupported(f"the model has a layer of its own, {type(layer).__name__}")
    if config.is_lora_enabled:
        raise Unsupported("we run no LoRA")
    require_defaults(config, _HANDLED_FIELDS)
    activation_of(layer)
    _require_engine(config.moe_parallel_config)
    inner = padded(config.intermediate_size_per_partition, scheme)
    require_kernels(scheme, layer.params_dtype, config.hidden_dim, inner)
    if layer.params_dtype != config.in_dtype:
        raise Unsupported("the layer's dtype is not the model's")


def _require_engine(parallel: Any) -> None:
    engine = get_current_vllm_config()
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _ALL_TO_ALLS:
        raise Unsupported(f"we do not run with the all-to-all {parallel.all2all_backend}")
    if engine.parallel_config.enable_elastic_ep:
        raise Unsupported("we do not run with elastic expert parallelism")
    offload = engine.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise Unsupported("we do not run offloaded weights")
    if "sharded" in engine.load_config.load_format:
        raise Unsupported("a sharded state holds weights as vLLM's own kernels lay them out")
    overrides = engine.model_config.quantization_config
    if overrides and overrides.moe:
        raise Unsupported("--quantization-config sets the experts' arithmetic")
    if getattr(envs, "VLLM_MARLIN_INPUT_DTYPE", None):
        raise Unsupported("VLLM_MARLIN_INPUT_DTYPE asks for Marlin")
