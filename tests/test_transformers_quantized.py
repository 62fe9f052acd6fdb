"""`quantize_experts` and transformers' FP8 experts, against `eager` on the dequantised weights."""

import copy
import gc
import weakref

import pytest
import torch
from harness import FORMATS, capture

transformers = pytest.importorskip("transformers")

from test_transformers import seeded_inference  # noqa: E402, F401
from tiny_models import (  # noqa: E402
    COMMON,
    FAMILIES,
    VOCABULARY,
    E,
    assert_close,
    custom_experts,
    experts_of,
    no_sync,
    randomise,
    routing,
    run_as,
    spy_on_fused_moe,
    tiny_model,
)
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear  # noqa: E402

from gemm_dispatch import quantize  # noqa: E402
from gemm_dispatch.integrations.transformers import layer, quantize_experts  # noqa: E402

NAMES = ("gate_up_proj", "down_proj")


@pytest.fixture
def fused(monkeypatch):
    return spy_on_fused_moe(monkeypatch)


def rounded_copy(model, format, **options):
    """A plain model whose experts hold what `format` can."""
    model = copy.deepcopy(model)
    for experts in (module for module in model.modules() if hasattr(module, "_apply_gate")):
        experts.config._experts_implementation = "eager"
        for name in layer.projection_names(experts):
            weights = getattr(experts, name)
            weights = weights.mT if experts.is_transposed else weights
            weights.copy_(quantize(weights, format, **options).dequantize())
    return model


def assert_close_but_for_activations(result, expected, format, tokens):
    """Rounding activations to e4m3 twice costs about 5%, and to int8 about 1.5%."""
    if format == "int8" or (format == "fp8_block" and tokens > 4):
        error = (result - expected).norm() / expected.norm()
        assert 1e-4 < error < (0.04 if format == "int8" else 0.1)
    else:
        assert_close(result, expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h", "openai_privacy_filter"])
def test_quantised_experts_match_eager_on_their_rounded_weights(device, family, format, fused):
    model = tiny_model(family)
    reference = experts_of(rounded_copy(model, format))
    quantize_experts(model.to(device), format)
    for tokens in (3, 40):
        inputs = routing(tokens, device)
        with no_sync(device):
            result = experts_of(model)(*inputs)
        expected = reference(*(tensor.cpu() for tensor in inputs))
        assert_close_but_for_activations(result.cpu(), expected, format, tokens)
    assert fused == {FAMILIES[family][0]} - {None}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_quantised_model_generates(device, family):
    model, prompt = tiny_model(family), torch.randint(2, VOCABULARY, (1, 5))
    model.set_experts_implementation("eager")
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = rounded_copy(model, "int4", group_size=32).generate(prompt, **options)
    quantize_experts(model, "int4", group_size=32)
    assert torch.equal(model.to(device).generate(prompt.to(device), **options).cpu(), expected)


def test_the_plain_weights_are_freed():
    model = tiny_model("gpt_oss").bfloat16()
    plain = [weakref.ref(getattr(experts_of(model), name)) for name in NAMES]
    before = model.get_memory_footprint()
    quantize_experts(model, "mxfp4")
    gc.collect()
    assert [weights() for weights in plain] == [None, None]
    weights = COMMON["num_hidden_layers"] * E * 3 * 64 * 32
    assert before - model.get_memory_footprint() == weights * (2 - 17 / 32)


@pytest.mark.parametrize("format", FORMATS)
def test_moving_and_casting_keep_the_weights(device, format):
    experts = custom_experts(has_bias=True)
    quantize_experts(experts, format)
    inputs, weights = routing(3, "cpu"), experts.down_proj.tensor().dequantize()
    expected = experts(*inputs)

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        moved = copy.deepcopy(experts).to(device)
        moved = moved.half() if dtype == torch.float16 else moved.to(dtype)
        held = moved.down_proj.tensor()
        assert (held.dtype, held.device.type) == (dtype, device.type)
        assert torch.equal(held.dequantize(torch.float32).cpu(), weights)
        assert format != "int4" or dtype == torch.float32 or held.scales.dtype == dtype
        hidden, ids, choices = (tensor.to(device) for tensor in inputs)
        result = moved(hidden.to(dtype), ids, choices)
        assert result.dtype == dtype
        assert (result.cpu() - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("format", FORMATS)
def test_a_state_dict_loads_into_a_model_quantised_alike(format):
    first, second, inputs = custom_experts(), custom_experts(), routing(3, "cpu")
    quantize_experts(first, format)
    quantize_experts(second, format)
    assert not torch.equal(second(*inputs), first(*inputs))
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(*inputs), first(*inputs))


def test_what_cannot_be_quantised_is_refused_before_any_change():
    with pytest.raises(ValueError, match="Linear has no experts"):
        quantize_experts(torch.nn.Linear(2, 2), "int8")
    with pytest.raises(ValueError, match="quantised already"):
        quantize_experts(fp8_model()[0], "int8")
    model = tiny_model("mixtral")
    with pytest.raises(ValueError, match="format must be one of"):
        quantize_experts(model, "int3")
    model.model.layers[1].to("meta")
    with pytest.raises(ValueError, match=r"layers\.1\..*gate_up_proj .* offloaded"):
        quantize_experts(model, "int8")
    assert isinstance(experts_of(model).down_proj, torch.nn.Parameter)


def test_a_quantised_model_cannot_go_back():
    model = tiny_model("mixtral")
    quantize_experts(model, "int8")
    with pytest.raises(ValueError, match="quantised already"):
        quantize_experts(model, "int4")
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="need experts_implementation='gemm_dispatch'"):
        model(torch.tensor([[2, 3]]))


def fp8_model(width=128, settings=(), **options):
    """A model with experts as transformers loads them in FP8, and a plain one that equals it."""
    sizes = {"num_hidden_layers": 1, "num_experts": E, "moe_intermediate_size": width}
    config = transformers.Qwen3MoeConfig(**COMMON | sizes, **dict(settings))
    plain = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model = copy.deepcopy(randomise(plain))
    linears = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    replace_with_fp8_linear(model, linears, transformers.FineGrainedFP8Config(**options))

    experts = experts_of(model).to_empty(device="cpu")
    for name in NAMES:
        values = (30 * torch.randn(getattr(experts, name).shape)).to(torch.float8_e4m3fn)
        scales = 2 ** torch.randint(-9, -5, getattr(experts, f"{name}_scale_inv").shape).float()
        getattr(experts, name).copy_(values)
        getattr(experts, f"{name}_scale_inv").copy_(scales)
        if width == 128 and experts.block_size == (128, 128):
            each = scales.repeat_interleave(128, dim=1)[:, : values.shape[1]]
            getattr(experts_of(plain), name).copy_(values.float() * each)
    model.set_experts_implementation("gemm_dispatch")
    return model, plain


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_experts_match_eager_on_their_dequantised_weights(device, scale_fmt, fused):
    model, plain = fp8_model(scale_fmt=scale_fmt)
    model.to(device)
    for tokens in (3, 40):
        inputs = routing(tokens, device)
        with no_sync(device):
            result = experts_of(model)(*inputs)
        expected = experts_of(plain)(*(tensor.cpu() for tensor in inputs))
        assert_close_but_for_activations(result.cpu(), expected, "fp8_block", tokens)
    tokens = torch.tensor([[2, 3, 4]])
    assert_close(model(tokens.to(device)).logits.cpu(), plain(tokens).logits)
    assert fused == {"silu"}


@pytest.mark.parametrize("alpha", [None, 1.702])
def test_fp8_experts_keep_a_clamped_gate(device, alpha, fused):
    model, plain = fp8_model(settings={"swiglu_limit": 0.5, "swiglu_alpha": alpha})
    reference, inputs = experts_of(plain), routing(3, "cpu")
    reference._apply_gate = experts_of(model)._apply_gate
    expected = run_as("batched_mm", reference, *inputs)
    result = experts_of(model).to(device)(*(tensor.to(device) for tensor in inputs))
    assert_close(result.cpu(), expected)
    assert not fused


def test_fp8_experts_are_not_copied(monkeypatch):
    experts, seen = experts_of(fp8_model()[0]), []
    monkeypatch.setattr(layer, "fused_moe", lambda x, *args, **kwargs: seen.extend(args[:2]) or x)
    experts(*routing(3, "cpu"))
    for name, weights in zip(NAMES, seen, strict=True):
        assert weights.values is getattr(experts, name)
        assert weights.scales is getattr(experts, f"{name}_scale_inv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation_scheme": "static"}, "activation_scheme='dynamic', got 'static'"),
        ({"weight_block_size": (64, 64)}, r"weight_block_size=\(128, 128\), got \(64, 64\)"),
        ({"weight_block_size": None}, "weight_block_size=.* got None"),
        ({"width": 96}, "a multiple of 128, got 96"),
    ],
)
def test_other_fp8_schemes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        experts_of(fp8_model(**options)[0])(*routing(3, "cpu"))


def test_fp8_experts_that_were_cast_are_refused():
    with pytest.raises(ValueError, match=r"in torch\.float8_e4m3fn, got torch\.bfloat16"):
        experts_of(fp8_model()[0]).bfloat16()(*routing(3, "cpu"))


def experts_in(format, device, dtype):
    if format == "published":
        return experts_of(fp8_model()[0]).to(device)
    model = tiny_model("gpt_oss").to(device, dtype)
    quantize_experts(model, format)
    return experts_of(model)


@pytest.mark.parametrize("format", [*FORMATS, "published"])
@pytest.mark.parametrize("tokens", [2, 40])
def test_a_graph_replays_with_new_routing(cuda, format, tokens):
    experts = experts_in(format, cuda, torch.bfloat16)
    hidden, ids, weights = routing(tokens, cuda)
    inputs = hidden.bfloat16(), ids, weights
    experts(*inputs)
    graph, result = capture(lambda: experts(*inputs))
    for old, new in zip(inputs, routing(tokens, cuda), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(result, experts(*inputs))


@pytest.mark.parametrize("format", ["fp8_block", "int4", "published"])
def test_experts_compile_whole(format):
    torch.compiler.reset()
    experts = experts_in(format, "cpu", torch.float32)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (3, 19):
        inputs = routing(tokens, "cpu")
        assert torch.equal(compiled(*inputs), experts(*inputs))
