"""Whether we can run a layer exactly as it is specified."""

from __future__ import annotations

import math
from typing import Any

from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_server_args

from gemm_dispatch import Activation
from gemm_dispatch.integrations.engines.eligibility import (
    activation,
    require_defaults,
    require_kernels,
)
from gemm_dispatch.integrations.engines.schemes import Scheme, Unsupported

_HANDLED_FIELDS = frozenset(
    """
    num_experts num_local_experts hidden_size intermediate_size_per_partition layer_id top_k
    num_fused_shared_experts params_dtype routing_method_type activation is_gated inplace
    apply_router_weight_on_input routed_scaling_factor gemm1_alpha gemm1_clamp_limit swiglu_limit
    gate_up_interleaved
    """.split()  # noqa: SIM905
)
"""Of `MoeRunnerConfig`: we honour them, or SGLang does around us."""
_UNSET_ARGUMENTS = """
    enable_lora lora_paths cpu_offload_gb offload_group_size elastic_ep_backend dwdp_size
    weight_cache_mode enable_fused_moe_sum_all_reduce enable_single_batch_overlap
""".split()  # noqa: SIM905
_LOAD_FORMATS = "auto", "pt", "safetensors", "fastsafetensors", "runai_streamer", "mistral", "dummy"
"""Others may hold weights as SGLang's own kernels lay them out."""


def require_supported(layer: Any, scheme: Scheme) -> None:
    config = layer.moe_runner_config
    if type(layer).__name__ not in ("FusedMoE", "DeepEPMoE"):
        raise Unsupported(f"the model has a layer of its own, {type(layer).__name__}")
    require_defaults(config, _HANDLED_FIELDS)
    if config.apply_router_weight_on_input and layer.with_bias:
        raise Unsupported("SGLang weights the bias too, with routing weights on the input")
    if layer.should_fuse_routed_scaling_factor_in_topk:
        raise Unsupported("the router applies routed_scaling_factor")
    activation_of(config)
    _require_engine()
    _require_all_to_all(layer, scheme)
    inner = config.intermediate_size_per_partition
    inner = getattr(layer.quant_method, "intermediate_size_per_partition", inner)  # if it pads
    require_kernels(scheme, layer.params_dtype, config.hidden_size, inner)


def activation_of(config: Any) -> Activation:
    """As SGLang's Triton layer reads these fields."""
    alpha, limit, clamp = config.gemm1_alpha, config.gemm1_clamp_limit, config.swiglu_limit
    match config.activation, config.is_gated, alpha, limit, clamp:
        case "silu", True, None, None, _:
            return activation("silu", "halves", limit=clamp)
        case "silu", True, None, _, None:
            return activation("silu_then_clamp", "halves", limit=limit)
        case "silu", True, _, _, None:
            gating = "interleaved" if config.gate_up_interleaved else "halves"
            return activation("silu", gating, alpha=alpha, limit=limit, offset=1)
        case "situ", True, _, _, None:
            return activation("situ", "halves", limit=alpha or 4, up_limit=limit or math.inf)
        case "gelu", True, None, None, None:
            return activation("gelu", "halves")
        case "relu2", False, None, None, None:
            return activation("relu2", "none")
    raise Unsupported(
        f"we have no {config.activation} with is_gated={config.is_gated}, gemm1_alpha={alpha}, "
        f"gemm1_clamp_limit={limit} and swiglu_limit={clamp}"
    )


def _require_engine() -> None:
    arguments = get_server_args()
    for name in _UNSET_ARGUMENTS:
        if getattr(arguments, name) not in (False, getattr(type(arguments), name)):
            raise Unsupported(f"we do not run with --{name.replace('_', '-')}")
    if arguments.load_format not in _LOAD_FORMATS:
        raise Unsupported(f"we do not run with --load-format {arguments.load_format}")
    # The others change how weights are loaded, or what the router returns.
    if (runner := get_moe_runner_backend().value) not in ("auto", "triton"):
        raise Unsupported(f"--moe-runner-backend is {runner}, and we replace only triton")


def _require_all_to_all(layer: Any, scheme: Scheme) -> None:
    if (carrier := get_moe_a2a_backend().value) not in ("none", "deepep"):
        raise Unsupported(f"we do not run with the all-to-all {carrier}")
    # Without that flag, the layer does not call its method.
    is_served = scheme.travels_as_fp8 and getattr(layer, "deprecate_flag", True)
    if carrier == "deepep" and (
        not is_served or layer.moe_runner_config.apply_router_weight_on_input
    ):
        raise Unsupported("we run DeepEP only for FP8 in blocks, weighted on the output")
