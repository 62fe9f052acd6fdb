"""`experts_implementation="gemm_dispatch"` against `eager`, on tiny random models and modules."""

import contextlib
import itertools
import types

import pytest
import torch
from harness import capture

transformers = pytest.importorskip("transformers")

from transformers.activations import ACT2FN  # noqa: E402
from transformers.integrations.moe import use_experts_implementation  # noqa: E402

from gemm_dispatch.integrations import transformers as integration  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")  # inside torch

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
    "openai_privacy_filter": (None, {"num_local_experts": E, "head_dim": 16}),  # its own gate
}


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def fused(monkeypatch):
    """The activations of the `fused_moe` calls so far."""
    seen, fused_moe = set(), integration.fused_moe

    def spy(*args, **kwargs):
        seen.add(kwargs["activation"])
        return fused_moe(*args, **kwargs)

    monkeypatch.setattr(integration, "fused_moe", spy)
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


def check_against_eager(experts, device, tokens=19):
    inputs = routing(tokens, device)
    expected = run_as("eager", experts.to(device), *inputs)
    with no_sync(device):
        result = run_as("gemm_dispatch", experts, *inputs)
    assert_close(result, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_matches_eager(device, family, fused):
    model, tokens = tiny_model(family), torch.randint(2, VOCABULARY, (2, 11))
    model.set_experts_implementation("eager")
    expected = model(tokens, use_cache=False)[0]
    assert not fused
    model.to(device).set_experts_implementation("gemm_dispatch")
    assert_close(model(tokens.to(device), use_cache=False)[0].cpu(), expected)
    assert fused == {FAMILIES[family][0]} - {None}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_experts_match_eager_in_fp32(device, family, dtype):
    # One module, since in a model rounding could flip a later layer's routing.
    experts = experts_of(tiny_model(family)).to(dtype)
    for tokens in (1, 150):
        hidden, ids, weights = routing(tokens, "cpu")
        hidden, weights = hidden.to(dtype), weights.to(dtype)
        expected = run_as("eager", experts.cpu().float(), hidden.float(), ids, weights.float())
        inputs = [tensor.to(device) for tensor in (hidden, ids, weights)]
        result = run_as("gemm_dispatch", experts.to(device, dtype), *inputs)
        assert result.dtype == dtype
        assert_close(result.cpu(), expected, dtype)


def test_greedy_generation_matches_eager(device):
    model = tiny_model("qwen3_moe").to(device)
    prompt = torch.randint(2, VOCABULARY, (1, 5)).to(device)
    ours = model.generate(prompt, max_new_tokens=6, do_sample=False)
    model.set_experts_implementation("eager")
    assert torch.equal(ours, model.generate(prompt, max_new_tokens=6, do_sample=False))


def test_a_saved_model_loads_with_the_implementation(tmp_path, fused):
    tiny_model("mixtral").save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(tmp_path, experts_implementation="gemm_dispatch")(torch.tensor([[2, 3]]))
    assert fused == {"silu"}


@pytest.mark.parametrize("act", ["silu", "relu2"])
@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=5)), ids=str)
def test_every_combination_of_flags(device, values, act):
    names = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "post_norm")
    check_against_eager(custom_experts(act, **dict(zip(names, values, strict=True))), device)


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        *[(act, "silu") for act in ("silu", "swish")],
        *[(act, "gelu") for act in ("gelu", "gelu_python")],
        *[(f"gelu_{x}", "gelu_tanh") for x in ("pytorch_tanh", "new", "fast", "accurate")],
        *[(act, None) for act in ("quick_gelu", "gelu_10", "relu2", "mish")],
    ],
)
def test_only_known_activations_are_fused(device, act, expected, fused):
    check_against_eager(custom_experts(act), device)
    assert fused == {expected} - {None}


def test_a_gate_replaced_after_a_call_is_obeyed():
    experts = custom_experts()
    check_against_eager(experts, torch.device("cpu"))
    experts._apply_gate = lambda x: x[..., :WIDTH] - x[..., WIDTH:]
    check_against_eager(experts, torch.device("cpu"))


@pytest.mark.parametrize("constant", ["alpha", "limit"])
def test_gpt_oss_with_other_constants_keeps_its_own_gate(constant, fused):
    experts = experts_of(tiny_model("gpt_oss"))
    setattr(experts, constant, 1.0)
    check_against_eager(experts, torch.device("cpu"))
    assert not fused


PATHS = {"fused": {}, "unfused": {"act": "mish"}, "normed": {"post_norm": True}}


@pytest.mark.parametrize("path", PATHS)
def test_the_expert_parallel_sentinel_contributes_nothing(device, path):
    experts = custom_experts(has_bias=True, **PATHS[path]).to(device)
    hidden, ids, weights = routing(19, device)
    is_remote = (torch.rand(ids.shape) < 0.5).to(device)
    is_remote[0] = True
    expected = run_as("eager", experts, hidden, ids, weights.masked_fill(is_remote, 0))
    inputs = hidden, ids.masked_fill(is_remote, E), weights.masked_fill(is_remote, torch.nan)
    result = run_as("gemm_dispatch", experts, *inputs)
    assert_close(result, expected)
    assert not result[0].any()


@pytest.mark.parametrize("path", PATHS)
def test_no_tokens(device, path):
    assert custom_experts(**PATHS[path]).to(device)(*routing(0, device)).shape == (0, H)


@pytest.mark.parametrize("path", PATHS)
def test_fp32_inputs_meet_half_weights_under_autocast(device, path):
    experts, inputs = custom_experts(**PATHS[path]).bfloat16().to(device), routing(9, device)
    with torch.autocast(device.type, torch.bfloat16):
        result = experts(*inputs)
    assert result.dtype == torch.float32
    assert_close(result, run_as("eager", experts.float(), *inputs), torch.bfloat16)


@pytest.mark.parametrize("path", PATHS)
def test_a_graph_replays_with_new_routing(cuda, path):
    experts, inputs = custom_experts(**PATHS[path]).to(cuda, torch.bfloat16), routing(9, cuda)
    experts(*inputs)
    graph, result = capture(lambda: experts(*inputs))
    for old, new in zip(inputs, routing(9, cuda), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(result, experts(*inputs))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "openai_privacy_filter"])
def test_experts_compile_whole(family):
    torch.compiler.reset()
    experts = experts_of(tiny_model(family))
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (5, 19):
        inputs = routing(tokens, "cpu")
        assert_close(compiled(*inputs), experts(*inputs))


@pytest.mark.parametrize("path", PATHS)
def test_backward_raises(path):
    experts = custom_experts(**PATHS[path])
    with torch.enable_grad(), pytest.raises(RuntimeError, match="inference only"):
        experts(*routing(5, "cpu")).sum().backward()
