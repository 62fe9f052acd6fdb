"""What a `config.json` leaves to its `model_type`. Families not listed here are like Llama."""

from __future__ import annotations

import re

_BERTS = (
    *("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "electra", "ernie"),
    *("megatron-bert", "rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer"),
    *("xlm-roberta", "xlm-roberta-xl", "xmod"),
)
_UNGATED_WITH_BIAS = (
    *_BERTS,
    *("biogpt", "bloom", "codegen", "ctrl", "fuyu", "git", "gpt2", "gpt_bigcode", "gpt_neo"),
    *("gpt_neox", "gptj", "nllb-moe", "openai-gpt", "opt", "persimmon", "phi", "starcoder2"),
    "xglm",
)
UNGATED = (
    *_UNGATED_WITH_BIAS,
    *("apertus", "arcee", "falcon", "jais2", "mpt", "nanochat", "nemotron", "nemotron_h", "rwkv"),
    "switch_transformers",
)
TRANSPOSED = ("aria", "aria_text", "gpt_oss", "llama4", "llama4_text", "openai_privacy_filter")
BIASED = (*_UNGATED_WITH_BIAS, "gpt_oss", "openai_privacy_filter", "recurrent_gemma")
BIAS_FIELD = {
    "ernie4_5": "use_bias",
    "falcon": "bias",
    "opt": "enable_bias",
    "starcoder2": "use_bias",
}
"""Where it is not `mlp_bias`."""

FOUR_TIMES_HIDDEN = ("bloom", "falcon", "gpt_neo", "mpt")
"""Their intermediate size, unless stated. The same goes for any config with `n_embd`."""
COUNTS_GATE_AND_UP = ("moshi", "recurrent_gemma")
NO_FEED_FORWARD = ("falcon_mamba", "mamba", "mamba2")

FIXED_TOP_K = {"nllb-moe": 2, "switch_transformers": 1}
HAS_EXPERTS = re.compile(r"moe|mixtral|llama4|gpt_oss|deepseek_v\d|qwen3_next|dbrx|jamba")
"""Their configs may omit a field that has its default value, which must not pass for dense."""
HAS_NARROW_EXPERTS = re.compile(r"qwen|deepseek|glm|ernie")
"""Their `intermediate_size` is that of their dense layers only."""
