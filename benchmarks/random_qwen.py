"""Qwen3-30B-A3B for vLLM with no download: its config, and weights that spread the routing."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_LAYERS = 48
_DENSE = "mlp.gate", *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "o"))
_NOT_EXPERTS = ["lm_head", *(f"model.layers.{i}.{name}" for i in range(_LAYERS) for name in _DENSE)]
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128}
MODELS: dict[str, dict[str, Any] | None] = {
    "qwen3-30b-bf16": None,
    "qwen3-30b-fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": _NOT_EXPERTS,
    },
    "qwen3-30b-int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"experts": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": _NOT_EXPERTS,
    },
}
"""Only the experts are quantised."""
_DEVIATION = 0.02
_FP8_SCALE = 2**-12  # a power of two, which DeepGEMM would otherwise requantise to
_INT4_DEVIATION = 4.3


def engine_options(name: str, folder: Path) -> dict[str, Any]:
    """The arguments of `vllm.LLM`, for an engine in this process."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    # vLLM's own random weights are so small that every token chooses the same experts.
    DummyModelLoader.load_weights = lambda _, model, config: _randomise(model)
    config = SIZES | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": _LAYERS,
        "dtype": "bfloat16",
        **({"quantization_config": MODELS[name]} if MODELS[name] else {}),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": str(folder), "load_format": "dummy", "kv_cache_memory_bytes": 3 << 30}


@torch.no_grad()
def _randomise(model: torch.nn.Module) -> None:
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.fill_(1)
        elif name.endswith("scale_inv"):
            weight.fill_(_FP8_SCALE)
        elif name.endswith("weight_scale"):
            weight.fill_(_DEVIATION / _INT4_DEVIATION)
        elif name.endswith("weight_packed"):
            pairs = weight.view(torch.uint8)  # from 1 to 15, which stand for -7 to 7
            pairs.random_(1, 16).add_(torch.randint_like(pairs, 1, 16), alpha=16)
        elif weight.dtype == torch.float8_e4m3fn:
            for expert in weight:
                normal = torch.randn_like(expert, dtype=torch.float32)
                expert.copy_(normal.clamp_(-5, 5) * _DEVIATION / _FP8_SCALE)
        elif name.endswith("weight"):
            weight.normal_(std=1 if "embed" in name else _DEVIATION)
