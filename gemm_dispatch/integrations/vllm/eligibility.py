"""Whether we can run a layer exactly as it is specified."""

from __future__ import annotations

import dataclasses
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config

from gemm_dispatch import available_backends
from gemm_dispatch.integrations.vllm.schemes import Scheme, Unsupported
from gemm_dispatch.layer_problem import ACTIVATIONS
from gemm_dispatch.problem import HALF_DTYPES

OUR_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "relu2_no_mul": "relu2",  # vLLM's `relu2` has a gate
    "swigluoai": "swiglu_oai",
}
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
    moe_parallel_config elastic_ep_max_dp_size max_num_tokens max_capture_size
    routing_method router_logits_dtype has_hash_routing shared_expert_prefix skip_final_all_reduce
    require_decomposed_backend require_partial_expert_execution require_routing_replay_capture
    """.split()  # noqa: SIM905
)
"""Of `FusedMoEConfig`: we honour them, or vLLM does around us. Any other must have its default."""


def has_tuned_kernels() -> bool:
    return "hopper" in available_backends()


def require_supported(layer: Any, scheme: Scheme) -> None:
    config = layer.moe_config
    if type(layer).__name__ not in _LAYER_CLASSES:
        raise Unsupported(f"the model has a layer of its own, {type(layer).__name__}")
    if config.is_lora_enabled:
        raise Unsupported("we run no LoRA")
    _require_default_options(config)
    _require_activation(layer)
    _require_sizes(layer, scheme)
    _require_engine(config.moe_parallel_config)
    if not has_tuned_kernels():
        raise Unsupported("we have no tuned kernels here; see `python -m gemm_dispatch`")


def _require_default_options(config: Any) -> None:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in _HANDLED_FIELDS and value not in (None, field.default):
            raise Unsupported(f"{field.name} is {value}")


def _require_activation(layer: Any) -> None:
    name = layer.activation.value
    if name not in OUR_ACTIVATIONS:
        raise Unsupported(f"we have no activation {name}")
    ours = ACTIVATIONS[OUR_ACTIVATIONS[name]]
    constants = {"swiglu_limit": ours.limit, "swiglu_alpha": ours.alpha, "swiglu_beta": ours.offset}
    for option, own in constants.items():
        for holder in (layer, layer.moe_config):
            if (value := getattr(holder, option)) not in (None, own):
                raise Unsupported(f"we have no {name} with {option} {value}")


def _require_sizes(layer: Any, scheme: Scheme) -> None:
    config = layer.moe_config
    if config.in_dtype not in HALF_DTYPES or layer.params_dtype != config.in_dtype:
        raise Unsupported("our tuned kernels take a model in bfloat16 or float16")
    # A block of FP8 must not hold both gate and up. MXFP4's shards are padded.
    multiple = {None: 8, "fp8_block": 128, "mxfp4": 1}.get(scheme.format, 32)
    if config.hidden_dim % (32 if scheme.format else 8):
        raise Unsupported(f"our tuned kernels take no hidden size of {config.hidden_dim}")
    if (size := config.intermediate_size_per_partition) % multiple:
        raise Unsupported(f"our tuned kernels take no intermediate size of {size} in this format")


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
