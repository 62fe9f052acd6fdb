"""`experts_implementation="gemm_dispatch"` against `eager`, on tiny random models and modules."""

import itertools

import pytest
import torch
from harness import capture

transformers = pytest.importorskip("transformers")

from harness.tiny_models import (  # noqa: E402
    FAMILIES,
    VOCABULARY,
    WIDTH,
    E,
    H,
    assert_close,
    custom_experts,
    experts_of,
    no_sync,
    routing,
    run_as,
    seeded_inference,  # noqa: F401
    spy_on_fused_moe,
    tiny_model,
)


@pytest.fixture
def fused(monkeypatch):
    return spy_on_fused_moe(monkeypatch)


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
    assert fused == {FAMILIES[family][0]}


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
def test_gpt_oss_with_other_constants_is_fused_with_them(constant, fused):
    experts = experts_of(tiny_model("gpt_oss"))
    setattr(experts, constant, 1.25)
    check_against_eager(experts, torch.device("cpu"))
    assert [f"{constant}=1.25" in name for name in fused] == [True]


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


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    ("product", "bias", "weight"), [(94_000, 0, 0.25), (100_000, -40_000, 1), (1e6, 0, -0.06)]
)
def test_unfused_fp16_is_finite_where_the_weighted_term_is(device, tokens, product, bias, weight):
    experts = custom_experts("relu", has_bias=True)
    experts.gate_up_proj.zero_()
    experts.gate_up_proj_bias.fill_(10)
    experts.down_proj.fill_(product / (100 * WIDTH))
    experts.down_proj_bias.fill_(bias)
    hidden, ids, _ = routing(tokens, device)
    weights = torch.tensor([weight, 0], device=device).expand(tokens, -1)
    result = experts.half().to(device)(hidden.half(), ids, weights)
    assert_close(result.cpu(), torch.full((tokens, H), (product + bias) * weight), torch.float16)


def test_unfused_fp16_keeps_small_activations_under_small_weights(device):
    experts = custom_experts("mish").half()
    experts.gate_up_proj *= 0.03
    experts.down_proj *= 10_000
    hidden, ids, weights = routing(19, device)
    hidden, weights = hidden.half(), weights / 10_000
    result = experts.to(device)(hidden, ids, weights)
    expected = run_as("eager", experts.float(), hidden.float(), ids, weights)
    assert_close(result, expected, torch.float16)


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


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "openai_privacy_filter", None])
def test_experts_compile_whole(family):
    torch.compiler.reset()
    experts = experts_of(tiny_model(family)) if family else custom_experts("mish")
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, limit in ((5, 7.0), (19, 0.5)):
        experts.limit = limit  # layers may differ in it, and share their compiled code
        inputs = routing(tokens, "cpu")
        assert_close(compiled(*inputs), experts(*inputs))


@pytest.mark.parametrize("path", PATHS)
def test_backward_raises(path):
    experts = custom_experts(**PATHS[path])
    with torch.enable_grad(), pytest.raises(RuntimeError, match="inference only"):
        experts(*routing(5, "cpu")).sum().backward()
