"""Whole models of one layer on disk, whose experts make most of the result."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from harness.published import CONFIGS, expert_tensors, publish

VOCABULARY, EXPERTS, HIDDEN, INNER = 512, 16, 512, 256
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": HIDDEN // 128,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "num_experts_per_tok": 2,
    "dtype": "bfloat16",
}
_EXPERTS = "model.layers.0.mlp.experts."


def config_of(kind):
    """gpt-oss, or else Qwen3-MoE with a shared expert."""
    if kind == "gpt-oss":
        sizes = {"num_local_experts": EXPERTS, "intermediate_size": INNER}
        config = transformers.GptOssConfig(**_SIZES, **sizes, architectures=["GptOssForCausalLM"])
        config.quantization_config = {"quant_method": "mxfp4"}
        return config
    config = transformers.Qwen3MoeConfig(
        **_SIZES,
        num_experts=EXPERTS,
        moe_intermediate_size=INNER,
        shared_expert_intermediate_size=INNER,
        norm_topk_prob=True,
        architectures=["Qwen3MoeForCausalLM"],
    )
    if CONFIGS[kind]:
        config.quantization_config = CONFIGS[kind]
    return config


def save_model(kind, folder):
    config, generator = config_of(kind), torch.Generator().manual_seed(0)

    def normal(*shape, size=1.0):
        return (torch.randn(shape, generator=generator) * size / shape[-1] ** 0.5).bfloat16()

    with torch.device("meta"):
        skeleton = getattr(transformers, config.architectures[0])(config)
    tensors = {
        name: torch.ones(p.shape) if "norm" in name else normal(*p.shape, size=_size(name))
        for name, p in skeleton.state_dict().items()
        if _EXPERTS not in name
    }
    w13, w2 = normal(EXPERTS, 2 * INNER, HIDDEN), normal(EXPERTS, HIDDEN, INNER, size=8)
    if kind == "gpt-oss":
        for name, weights in (("gate_up_proj", w13), ("down_proj", w2)):
            values, scales = publish(kind, weights)[0].values()
            tensors[f"{_EXPERTS}{name}_blocks"] = values.unflatten(-1, (-1, 16))
            tensors[f"{_EXPERTS}{name}_scales"] = scales
            tensors[f"{_EXPERTS}{name}_bias"] = normal(*weights.shape[:2], size=8)
    else:
        shared = {"_gate": (1, HIDDEN), ".down_proj": (HIDDEN, INNER)}
        for name, shape in (
            shared | dict.fromkeys((".gate_proj", ".up_proj"), (INNER, HIDDEN))
        ).items():
            tensors[f"model.layers.0.mlp.shared_expert{name}.weight"] = normal(*shape, size=2)
        tensors |= {_EXPERTS + name: t for name, t in expert_tensors(kind, w13, w2)[0].items()}
    save_file(tensors, folder / "model.safetensors")
    save_config(config, folder)
    return folder


def save_config(config, folder):
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _size(name):
    return HIDDEN**0.5 if "embed" in name else 2 if "lm_head" in name else 1
