"""Small models of real architectures on disk, as their publishers store them."""

import functools
import json
import re

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from harness.layouts import LAYOUTS

EXPERTS, HIDDEN, WIDTH = 4, 256, 128
TOKENS = torch.arange(3, 23)[None]

# Each takes the place of a config's default, in every section that has the field.
_SIZES = {
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "first_k_dense_replace": 0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS),
    **dict.fromkeys(("n_group", "topk_group", "depth"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 2),
    **dict.fromkeys(("index_n_heads", "o_groups", "linear_num_value_heads"), 2),
    "linear_num_key_heads": 2,
    **dict.fromkeys(("out_hidden_size", "projector_input_dim", "projector_output_dim"), HIDDEN),
    "vision_output_dim": HIDDEN,
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank"), 128),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"), WIDTH),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), WIDTH),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "share_expert_dim"), WIDTH),
}
_FULL = {"layer_types": ["full_attention"]}
_SPARSE = {"mlp_layer_types": ["sparse"]}
_SETTINGS = {
    "deepseek_v4": {"mlp_layer_types": ["moe"], "swiglu_limit": 1.0, "head_dim": 128},
    "gemma4": {
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "moe_intermediate_size": 192,
    },
    "glm_moe_dsa": _SPARSE,
    "inkling_audio": {"n_mel_bins": 2},
    "inkling_mm_model": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
    "inkling_vision": {"patch_size": 2, "n_layers": 3},
    "lfm2_moe": _FULL | {"num_dense_layers": 0},
    "minimax_m3_vl": _SPARSE | {"swiglu_limit": 1.0},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe"],
        "moe_latent_size": 128,
        "mamba_num_heads": 8,
    },
    "qwen3_5_moe": _FULL,
    "qwen3_next": _FULL,
    "step3p7": _SPARSE | {"swiglu_limits": [0.5], "sliding_window": 64},
}
_TEXT_MODELS = {"mistral3": "mistral4"}
# Where transformers does not save under the publisher's names.
_AS_PUBLISHED = {"deepseek_v4": (r"^model\.", ""), "kimi_k25": (r"model\.blocks", "model.layers")}
_STACK = re.compile(r"(.*)\.(experts\.(gate_up|down)_proj|(in|out)put_linear\.weight)")
_MATRIX = re.compile(
    r"(?!.*(vis|index|compressor|projector)).*(_proj\w*|\.w[123]|\.w[qo]_[ab]|wkv)\.weight"
)


def _small(config_class, settings, **sections):
    fields = config_class(**sections).to_dict()
    known = {name: size for name, size in _SIZES.items() if name in fields}
    for name in config_class.sub_configs:
        if fields.get(name) and name not in sections:
            kind = fields[name]["model_type"]
            section = _small(transformers.CONFIG_MAPPING[kind], _SETTINGS.get(kind, {}))
            known[name] = section.to_dict()
    return config_class(**known | settings | sections)


def small_config(family, **settings):
    config_class, settings = (
        transformers.CONFIG_MAPPING[family],
        _SETTINGS.get(family, {}) | settings,
    )
    if "text_config" not in config_class.sub_configs:
        return _small(config_class, settings)
    text = _TEXT_MODELS.get(family) or config_class().text_config.model_type
    return _small(
        config_class, {}, text_config=_small(transformers.CONFIG_MAPPING[text], settings).to_dict()
    )


@functools.cache
def _random_model(family, **settings):
    """Its class and config, and its tensors under their published names."""
    config = small_config(family, **settings)
    is_text = "text_config" not in config.sub_configs
    auto = (
        transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(config)
        for name, weight in model.named_parameters():
            if (
                "experts." in name
                or "embed_tokens" in name
                or name.endswith(("gate.weight", "router.weight"))
            ):
                weight.normal_(std=1 if "embed" in name else 0.08)
    config.architectures, config.dtype = [type(model).__name__], torch.float32
    state = {
        key: tensor
        for key, tensor in model.state_dict().items()
        if key not in model.all_tied_weights_keys
    }
    return type(model), config, revert_weight_conversion(model, state)


def publish(folder, family, layout, *, stacked=False, dense=None, **settings):
    """Writes a model in that layout, and returns a plain one of the weights that it stands for.

    `dense` is the layout of the other linear layers, and `stacked` keeps stacks of experts whole.
    """
    model_class, config, plain = _random_model(family, **settings)
    layout = LAYOUTS.get(layout) if isinstance(layout, str) else layout
    tensors, exact = {}, {}
    for key, weights in plain.items():
        name = key.removesuffix(".weight")
        if weights.dim() == 3 and (_STACK.fullmatch(key) or ".moe." in key):
            is_transposed = family in ("gpt_oss", "llama4", "qwen3_vl_moe")
            own, exact[key] = pack_stack(layout, key, weights, is_transposed, stacked)
        elif weights.dim() == 2 and (".experts." in key or dense) and _MATRIX.fullmatch(key):
            parts, exact[key] = (layout if ".experts." in key else LAYOUTS[dense]).pack(weights)
            own = {f"{name}.{suffix}": tensor for suffix, tensor in parts.items()}
        else:
            own, exact[key] = {key: weights}, weights
        tensors |= own

    if family in _AS_PUBLISHED:
        tensors = {re.sub(*_AS_PUBLISHED[family], key): tensor for key, tensor in tensors.items()}
    folder.mkdir(exist_ok=True)
    save_tensors(tensors, folder)
    fields = json.loads(config.to_json_string())
    if layout.is_beside:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": layout.stated}))
    elif layout.stated:
        (fields["text_config"] if family == "kimi_k25" else fields)["quantization_config"] = (
            layout.stated
        )
    if layout is LAYOUTS["DeepSeek's FP4"]:
        fields["expert_dtype"] = "fp4"
    (folder / "config.json").write_text(json.dumps(fields))
    return model_class.from_pretrained(
        None, config=config, state_dict=exact, experts_implementation="eager"
    )


def pack_stack(layout, key, weights, is_transposed, stacked):
    matrices, tensors = weights.mT if is_transposed else weights, {}
    if stacked:
        parts, exact = zip(*map(layout.pack, matrices), strict=True)
        for suffix in parts[0]:
            stack = torch.stack([own[suffix] for own in parts])
            is_flipped = is_transposed and stack.dim() == 3 and "blocks" not in parts[0]
            if key.endswith(".weight"):
                name = f"{key.removesuffix('weight')}{suffix}"
            else:
                name = f"{key}_{suffix}".removesuffix("_weight").replace(
                    "weight_scale_inv", "scale_inv"
                )
            tensors[name] = stack.mT if is_flipped else stack
    else:
        match, exact = _STACK.fullmatch(key), []
        names = ("gate", "up") if match[3] == "gate_up" or match[4] == "in" else ("down",)
        for expert, matrix in enumerate(matrices):
            parts, halves = zip(*map(layout.pack, matrix.chunk(len(names))), strict=True)
            exact.append(torch.cat(halves))
            for name, own in zip(names, parts, strict=True):
                tensors |= {
                    f"{match[1]}.experts.{expert}.{name}_proj.{s}": t for s, t in own.items()
                }
    exact = torch.stack(list(exact))
    return tensors, exact.mT.contiguous() if is_transposed else exact


def save_tensors(tensors, folder):
    copies = {key: t.clone(memory_format=torch.contiguous_format) for key, t in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


def logits(model):
    return model(input_ids=TOKENS.to(model.device), use_cache=False).logits[0].float().cpu()


def assert_close_logits(model, reference, tolerance):
    """Of most tokens, since rounding may send one or two to another expert."""
    expected = logits(reference)
    errors = (logits(model) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.quantile(0.75) < tolerance
