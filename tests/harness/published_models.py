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


def config_of(kind, has_shared_expert=True):
    """gpt-oss, or else Qwen3-MoE."""
    if kind == "gpt-oss":
        sizes = {"num_local_experts": EXPERTS, "intermediate_size": INNER, "swiglu_limit": 7.0}
        config = transformers.GptOssConfig(**_SIZES, **sizes, architectures=["GptOssForCausalLM"])
        config.quantization_config = {"quant_method": "mxfp4"}
        return config
    config = transformers.Qwen3MoeConfig(
        **_SIZES,
        num_experts=EXPERTS,
        moe_intermediate_size=INNER,
        shared_expert_intermediate_size=INNER * has_shared_expert,
        norm_topk_prob=True,
        architectures=["Qwen3MoeForCausalLM"],
    )
    if CONFIGS[kind]:
        config.quantization_config = CONFIGS[kind]
    return config


def _model(kind, seed, has_shared_expert):
    """A checkpoint's tensors; and the experts' weights as we hold them."""
    config, generator = config_of(kind), torch.Generator().manual_seed(seed)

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
        ours = []
        for name, weights in (("gate_up_proj", w13), ("down_proj", w2)):
            parts, packed = publish(kind, weights)
            tensors[f"{_EXPERTS}{name}_blocks"] = parts["weight"].unflatten(-1, (-1, 16))
            tensors[f"{_EXPERTS}{name}_scales"] = parts["weight_scale"]
            tensors[f"{_EXPERTS}{name}_bias"] = normal(*weights.shape[:2], size=8)
            ours.append(packed)
        return tensors, ours
    shared = {"_gate": (1, HIDDEN), ".down_proj": (HIDDEN, INNER)}
    shared |= dict.fromkeys((".gate_proj", ".up_proj"), (INNER, HIDDEN))
    for name, shape in shared.items() if has_shared_expert else ():
        tensors[f"model.layers.0.mlp.shared_expert{name}.weight"] = normal(*shape, size=2)
    experts, *ours = expert_tensors(kind, w13, w2)
    return tensors | {_EXPERTS + name: tensor for name, tensor in experts.items()}, ours


def save_model(kind, folder, has_shared_expert=True, seed=0):
    save_file(_model(kind, seed, has_shared_expert)[0], folder / "model.safetensors")
    save_config(config_of(kind, has_shared_expert), folder)
    return folder


def dequantized_model(kind, seed=0):
    """In transformers and fp32. Its Qwen3 has no shared expert."""
    config, (tensors, ours) = config_of(kind), _model(kind, seed, has_shared_expert=False)
    for name, weights in zip(("gate_up_proj", "down_proj"), ours, strict=True):
        plain = weights if kind == "bf16" else weights.dequantize(torch.float32)
        tensors[_EXPERTS + name] = plain.mT if kind == "gpt-oss" else plain
    model = getattr(transformers, config.architectures[0])(config).float()
    assert not model.load_state_dict(tensors, strict=False).missing_keys
    return model.eval()


def save_config(config, folder):
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _size(name):
    return HIDDEN**0.5 if "embed" in name else 2 if "lm_head" in name else 1
