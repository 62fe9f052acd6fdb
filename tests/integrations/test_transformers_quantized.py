"""`quantize_experts` and transformers' FP8 experts, against `eager` on the dequantised weights."""

import copy
import gc
import weakref

import pytest
import torch
from harness import FORMATS, capture

transformers = pytest.importorskip("transformers")

from harness.tiny_models import (  # noqa: E402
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
    seeded_inference,  # noqa: F401
    spy_on_fused_moe,
    tiny_model,
)
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear  # noqa: E402
from transformers.quantizers.quantizer_finegrained_fp8 import (  # noqa: E402
    FineGrainedFP8HfQuantizer,
)

from gemm_dispatch import QuantizedTensor, fused_moe, join_experts, quantize  # noqa: E402
from gemm_dispatch.integrations.transformers import layer, load_model, packed, quantize_experts  # noqa: E402

NAMES = ("gate_up_proj", "down_proj")


@pytest.fixture
def fused(monkeypatch):
    return spy_on_fused_moe(monkeypatch)


def down_proj(experts):
    return packed.packed_weights(experts, torch.empty(0))[1]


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


def assert_close_but_for_activations(result, expected, format):
    """Rounding activations to e4m3 twice costs about 5%, and to int8 about 1.5%."""
    if format in ("int8", "fp8_block", "fp8", "int4_fp8", "mxfp4_fp8"):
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
        assert_close_but_for_activations(result.cpu(), expected, format)
    assert fused == {FAMILIES[family][0]}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_quantised_model_generates(device, family):
    model, prompt = tiny_model(family), torch.randint(2, VOCABULARY, (1, 5))
    model.set_experts_implementation("eager")
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = rounded_copy(model, "int4", group_size=32).generate(prompt, **options)
    quantize_experts(model, "int4", group_size=32)
    assert torch.equal(model.to(device).generate(prompt.to(device), **options).cpu(), expected)


def test_bf12_is_refused_for_a_model_in_fp16(tmp_path):
    model, message = tiny_model("mixtral").half(), "bf12 is for a model in bfloat16, not float16"
    with pytest.raises(ValueError, match=message):
        quantize_experts(model, "bf12")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, format="bf12")
    assert experts_of(load_model(tmp_path, format="bf12", dtype="bfloat16")).packed_layouts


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
    inputs, weights = routing(3, "cpu"), down_proj(experts).dequantize()
    expected = experts(*inputs)

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        moved = copy.deepcopy(experts).to(device)
        moved = moved.half() if dtype == torch.float16 else moved.to(dtype)
        held = down_proj(moved)
        assert (held.dtype, held.device.type) == (dtype, device.type)
        assert torch.equal(held.dequantize(torch.float32).cpu(), weights)
        assert "int4" not in format or held.scales.dtype == dtype
        hidden, ids, choices = (tensor.to(device) for tensor in inputs)
        result = moved(hidden.to(dtype), ids, choices)
        assert result.dtype == dtype
        assert (result.cpu() - expected).norm() < (
            0.08 if "fp8" in format else 0.04
        ) * expected.norm()


def test_autocast_decides_the_dtype_of_fp32_inputs(device):
    experts, (hidden, ids, weights) = custom_experts().bfloat16(), routing(9, device)
    quantize_experts(experts.to(device), "int4")
    with torch.autocast(device.type, torch.bfloat16):
        result = experts(hidden, ids, weights)
    assert result.dtype == torch.float32
    assert torch.equal(result, experts(hidden.bfloat16(), ids, weights).float())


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


def fp8_model(width=128, settings=(), is_split=True, **options):
    """A model with experts as transformers loads them in FP8, and a plain one that equals it."""
    sizes = {"num_hidden_layers": 1, "num_experts": E, "moe_intermediate_size": width}
    config = transformers.Qwen3MoeConfig(**COMMON | sizes | dict(settings))
    plain = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model = copy.deepcopy(randomise(plain))
    linears = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    replace_with_fp8_linear(model, linears, transformers.FineGrainedFP8Config(**options))

    experts = experts_of(model).to_empty(device="cpu")
    for name, parts in zip(NAMES, (2 if is_split else 1, 1), strict=True):
        values = (30 * torch.randn(getattr(experts, name).shape)).to(torch.float8_e4m3fn)
        n, k = values.shape[1] // parts, values.shape[2]
        scales = 2 ** torch.randint(-9, -5, (E, parts, -(-n // 128), -(-k // 128))).float()
        each = scales[:, :, torch.arange(n) // 128][..., torch.arange(k) // 128].flatten(1, 2)
        getattr(experts_of(plain), name).copy_(values.float() * each)
        getattr(experts, name).copy_(values)
        held = getattr(experts, f"{name}_scale_inv")
        held.data = scales.flatten(1, 2).to(held.dtype)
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
        assert_close_but_for_activations(result.cpu(), expected, "fp8_block")
    tokens = torch.tensor([[2, 3, 4]])
    logits = model(tokens.to(device)).logits.cpu()
    assert_close_but_for_activations(logits, plain(tokens).logits, "fp8_block")
    assert fused == {"silu"}


@pytest.mark.parametrize("width", [96, 192, 352])
def test_fp8_gate_and_up_keep_their_own_blocks(device, width):
    model, plain = fp8_model(width)
    experts, inputs = experts_of(model), routing(19, "cpu")
    halves = experts.gate_up_proj.chunk(2, dim=1), experts.gate_up_proj_scale_inv.chunk(2, dim=1)
    parts = *zip(*halves, strict=True), (experts.down_proj, experts.down_proj_scale_inv)
    w13, w2, _, _ = join_experts(*(QuantizedTensor.from_checkpoint("fp8_block", *p) for p in parts))
    hidden, ids, weights = (tensor.to(device) for tensor in inputs)
    result = experts.to(device)(hidden, ids, weights)
    assert_close_but_for_activations(result.cpu(), experts_of(plain)(*inputs), "fp8_block")
    joined = fused_moe(hidden, w13.to(device), w2.to(device), weights, ids)
    assert (result - joined).norm() < 0.01 * joined.norm()


def test_a_published_fp8_folder_of_352_rows_runs_right(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    model, plain = fp8_model(352, {"hidden_size": 256})
    linears = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    model.config.quantization_config = transformers.FineGrainedFP8Config(
        modules_to_not_convert=linears
    )
    model.save_pretrained(tmp_path)
    # Without a GPU it would dequantise.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="gemm_dispatch")
    inputs = torch.randn(19, 256), *routing(19, "cpu")[1:]
    result, expected = experts_of(loaded)(*inputs), experts_of(plain)(*inputs)
    assert_close_but_for_activations(result, expected, "fp8_block")


def test_fp8_gate_and_up_that_were_quantised_as_one_stay_one(fused):
    model, plain = fp8_model(192, is_split=False)
    inputs = routing(19, "cpu")
    result, expected = experts_of(model)(*inputs), experts_of(plain)(*inputs)
    assert_close_but_for_activations(result, expected, "fp8_block")
    assert fused == {"silu"}


@pytest.mark.parametrize("alpha", [None, 1.702])
def test_fp8_experts_keep_a_clamped_gate(device, alpha, fused):
    model, plain = fp8_model(settings={"swiglu_limit": 0.5, "swiglu_alpha": alpha})
    reference, inputs = experts_of(plain), routing(3, "cpu")
    reference._apply_gate = experts_of(model)._apply_gate
    expected = run_as("batched_mm", reference, *inputs)
    result = experts_of(model).to(device)(*(tensor.to(device) for tensor in inputs))
    assert_close_but_for_activations(result.cpu(), expected, "fp8_block")
    assert fused == {"silu(alpha=1.702, limit=0.5, offset=1.0)" if alpha else "silu(limit=0.5)"}


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_experts_are_not_copied(monkeypatch, scale_fmt):
    experts, seen = experts_of(fp8_model(scale_fmt=scale_fmt)[0]), []
    monkeypatch.setattr(layer, "fused_moe", lambda x, *args, **kwargs: seen.extend(args[:2]) or x)
    experts(*routing(3, "cpu"))
    for name, weights in zip(NAMES, seen, strict=True):
        assert weights.values is getattr(experts, name)
        assert weights.scales.data_ptr() == getattr(experts, f"{name}_scale_inv").data_ptr()


def test_fp8_experts_with_a_scale_for_each_projection(device, fused):
    model, plain = fp8_model(weight_block_size=None, activation_scheme="static")
    inputs = routing(19, "cpu")
    result = experts_of(model).to(device)(*(tensor.to(device) for tensor in inputs))
    assert_close_but_for_activations(result.cpu(), experts_of(plain)(*inputs), "fp8_block")
    assert fused == {"silu"}


def test_other_fp8_schemes_are_refused():
    with pytest.raises(ValueError, match=r"block_size=\(128, 128\) or None, got \(64, 64\)"):
        experts_of(fp8_model(weight_block_size=(64, 64))[0])(*routing(3, "cpu"))
    experts = experts_of(fp8_model()[0])
    experts.down_proj = torch.nn.Parameter(experts.down_proj.view(torch.int8), requires_grad=False)
    with pytest.raises(ValueError, match=r"FP4 experts .*load_model"):
        experts(*routing(3, "cpu"))


def test_fp8_experts_that_were_cast_are_refused():
    with pytest.raises(ValueError, match=r"in torch\.float8_e4m3fn, got torch\.bfloat16"):
        experts_of(fp8_model()[0]).bfloat16()(*routing(3, "cpu"))


PUBLISHED = {"published": {}, "ragged": {"width": 192, "scale_fmt": "ue8m0"}}
PUBLISHED["tensors"] = {"weight_block_size": None}


def experts_in(format, device, dtype):
    if format in PUBLISHED:
        return experts_of(fp8_model(**PUBLISHED[format])[0]).to(device)
    model = tiny_model("gpt_oss").to(device, dtype)
    quantize_experts(model, format)
    return experts_of(model)


@pytest.mark.parametrize("format", [*FORMATS, *PUBLISHED])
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


@pytest.mark.parametrize("format", ["fp8_block", "int4", *PUBLISHED])
def test_experts_compile_whole(format):
    torch.compiler.reset()
    experts = experts_in(format, "cpu", torch.float32)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (3, 19):
        inputs = routing(tokens, "cpu")
        assert torch.equal(compiled(*inputs), experts(*inputs))
