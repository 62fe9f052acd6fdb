"""Tiny random transformers models and experts modules, and ways to run and compare them."""

import contextlib
import types

import pytest
import torch
import transformers
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

from gemm_dispatch.integrations.transformers import layer

E, H, WIDTH, TOP_K, VOCABULARY = 8, 64, 32, 2, 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": H,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": TOP_K,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
ROUTED = {"n_routed_experts": E, "moe_intermediate_size": WIDTH}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
# By model type: the activation that is fused, and the rest of the configuration.
FAMILIES = {
    "qwen3_moe": ("silu", {"num_experts": E, "moe_intermediate_size": WIDTH}),
    "mixtral": ("silu", {"num_local_experts": E}),
    "granitemoe": ("silu", {"num_local_experts": E}),
    "gpt_oss": ("swiglu_oai", {"num_local_experts": E, "head_dim": 16}),
    "deepseek_v3": (
        "silu",
        ROUTED | LATENT | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
    ),
    "nemotron_h": ("relu2", ROUTED | {"layers_block_type": ["attention", "moe"], "head_dim": 16}),
    "openai_privacy_filter": (
        "silu(alpha=1.702, limit=7.0, offset=1.0)",
        {"num_local_experts": E, "head_dim": 16},
    ),
}


def spy_on_fused_moe(monkeypatch):
    """The activations of the `fused_moe` calls so far."""
    seen, fused_moe = set(), layer.fused_moe

    def spy(*args, **kwargs):
        seen.add(str(kwargs["activation"]))
        return fused_moe(*args, **kwargs)

    monkeypatch.setattr(layer, "fused_moe", spy)
    return seen


def randomise(module):
    """Large enough for the experts to matter, and for a gate's clamps to bite."""
    for name, weight in module.named_parameters():
        if "norm" not in name:
            weight.normal_(std=0.5 if "up_proj" in name else 0.1)
    return module.eval()


def tiny_model(family):
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family][1])
    is_encoder = family == "openai_privacy_filter"
    auto = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    return randomise(auto.from_config(config, experts_implementation="gemm_dispatch"))


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "_apply_gate"))


def routing(tokens, device):
    weights, ids = torch.randn(tokens, E).softmax(dim=1).topk(TOP_K)
    return torch.randn(tokens, H).to(device), ids.to(device), weights.to(device)


def run_as(implementation, experts, *inputs):
    experts.config._experts_implementation = implementation
    return experts(*inputs)


def assert_close(result, expected, dtype=torch.float32):
    assert result.shape == expected.shape
    error = (result.float() - expected).abs().max() / expected.abs().max()
    assert error <= max(3 * torch.finfo(dtype).eps, 1e-4)


@contextlib.contextmanager
def no_sync(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def custom_experts(act="silu", post_norm=False, **flags):
    """A module with any flags, whose own `forward` takes one choice at a time."""

    @use_experts_implementation(**flags)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn = ACT2FN[act]
            self.gains = torch.nn.Parameter(torch.empty(E, H))
            gated = flags.get("has_gate", True)
            self.first = "gate_up_proj" if gated else "up_proj"
            for name, n, k in ((self.first, (1 + gated) * WIDTH, H), ("down_proj", H, WIDTH)):
                shape = (k, n) if flags.get("is_transposed") else (n, k)
                setattr(self, name, torch.nn.Parameter(torch.empty(E, *shape)))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.empty(E, n)))

        def project(self, name, x, ids):
            equation = "tsk,tskn->tsn" if self.is_transposed else "tsk,tsnk->tsn"
            product = torch.einsum(equation, x, getattr(self, name)[ids])
            return product + getattr(self, f"{name}_bias")[ids] if self.has_bias else product

        def _apply_post_expert_norm(self, rows, ids):
            return rows / rows.norm(dim=-1, keepdim=True) * self.gains[ids]  # NaN for zero rows

        def forward(self, hidden, ids, weights):
            x = self.project(self.first, hidden[:, None].expand(-1, TOP_K, -1), ids)
            if not self.has_gate:
                x = self.act_fn(x)
            elif self.is_concatenated:
                x = self._apply_gate(x)
            else:
                x = self.act_fn(x[..., ::2]) * x[..., 1::2]
            x = self.project("down_proj", x, ids)
            x = self._apply_post_expert_norm(x, ids) if post_norm else x
            return (x * weights[..., None]).sum(dim=1)

    experts = Experts(types.SimpleNamespace(_experts_implementation="gemm_dispatch"))
    if post_norm:
        experts.has_post_expert_norm = True  # 5.17's decorator does not take it
    return randomise(experts)


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
