"""Quantised experts through everything that saves, loads, walks or moves a model's tensors."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from harness import FORMATS

transformers = pytest.importorskip("transformers")

from harness.tiny_models import (  # noqa: E402
    FAMILIES,
    experts_of,
    seeded_inference,  # noqa: F401
    tiny_model,
)
from safetensors.torch import load, load_file, save, save_file  # noqa: E402

from gemm_dispatch import quantize  # noqa: E402
from gemm_dispatch.integrations.transformers import packed, quantize_experts  # noqa: E402
from gemm_dispatch.ops.operands import operand  # noqa: E402

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
every_format = pytest.mark.parametrize("format", FORMATS)
TOKENS = torch.arange(2, 9)[None]


def quantized(format, family="mixtral", **options):
    model = tiny_model(family)
    quantize_experts(model, format, **options)
    return model


def logits(model):
    return model(TOKENS, use_cache=False)[0]


def assert_same(model, expected):
    assert torch.equal(logits(model), logits(expected))
    assert model.get_memory_footprint() == expected.get_memory_footprint()


@pytest.mark.parametrize(
    ("family", "format"),
    [*((f, "int4") for f in FAMILIES), *((f, x) for f in ("mixtral", "gpt_oss") for x in FORMATS)],
)
def test_a_saved_model_comes_back_packed(tmp_path, family, format):
    model = loaded = quantized(format, family)
    for folder, size in (("whole", "1GB"), ("shards", "30KB")):
        loaded.save_pretrained(tmp_path / folder, max_shard_size=size)
        loaded, report = type(model).from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(report.values())
        assert_same(loaded, model)
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2


@pytest.mark.parametrize("sizes", [("1GB", "1GB"), ("60KB", "1GB"), ("60KB", "30KB")], ids=str)
def test_saving_over_the_source(tmp_path, sizes):
    tiny_model("qwen3_moe").save_pretrained(tmp_path, max_shard_size=sizes[0])
    model = from_pretrained(tmp_path)
    quantize_experts(model, "int8")
    expected = copy.deepcopy(model)
    for _ in range(2):
        model.save_pretrained(tmp_path, max_shard_size=sizes[1])
        model = from_pretrained(tmp_path)
        assert_same(model, expected)


def test_a_source_that_would_hide_the_shards_is_named(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path)
    quantize_experts(model, "int8")
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    with pytest.raises(ValueError, match=r"model\.safetensors is left from before"):
        from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_same(from_pretrained(tmp_path), model)


@pytest.mark.parametrize("second", [None, "mxfp4"])
def test_each_layer_comes_back_in_its_own_format(tmp_path, second):
    model = tiny_model("mixtral")
    quantize_experts(model.model.layers[0], "int4", group_size=32)
    if second:
        quantize_experts(model.model.layers[1], second)
    model.save_pretrained(tmp_path)
    assert_same(from_pretrained(tmp_path), model)
    assert_same(transformers.AutoModel.from_pretrained(tmp_path), model.model)


@every_format
def test_a_saved_model_loads_in_another_dtype_and_can_be_cast(tmp_path, format):
    model = quantized(format)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path).half()), logits(model.half()))
    loaded = from_pretrained(tmp_path, dtype=torch.float16).half()  # for the rotary buffer
    assert torch.equal(logits(loaded), logits(model))
    loaded = from_pretrained(tmp_path, dtype=torch.float16)
    assert {p.dtype for p in loaded.parameters() if p.is_floating_point()} == {torch.float16}


WITHOUT_THE_LIBRARY = """
import sys, transformers
for folder in sys.argv[1:]:
    for options in ({}, {"ignore_mismatched_sizes": True}, {"experts_implementation": "eager"}):
        try:
            transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        except (RuntimeError, ValueError) as error:
            assert "gemm_dispatch" in str(error) or "ignore_mismatched_sizes" in str(error), error
        else:
            sys.exit(f"{folder} loaded with {options}")
"""


def test_without_the_library_loading_raises(tmp_path):
    cases = {"mixtral": "int8", "gpt_oss": "fp8_block", "granitemoe": "int4", "qwen3_moe": "mxfp4"}
    for family, format in cases.items():
        quantized(format, family).save_pretrained(tmp_path / family)
    command = [sys.executable, "-c", WITHOUT_THE_LIBRARY, *cases]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("lost", ["down_proj", "w2_scales_int8_0", "_scales_int8_0"])
def test_a_checkpoint_that_lacks_a_part_is_refused(tmp_path, lost):
    quantized("int8", "gpt_oss").save_pretrained(tmp_path)
    state = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    kept = {key: value for key, value in state.items() if not key.endswith(lost)}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises((ValueError, RuntimeError), match=r"lacks|must have shape|mismatched_sizes"):
        from_pretrained(tmp_path)


def test_a_model_with_a_second_method_is_not_saved(tmp_path):
    model = tiny_model("mixtral")
    model.config.quantization_config = other = transformers.FineGrainedFP8Config()
    quantize_experts(model, "int8")
    with pytest.raises(ValueError, match="one quantisation method"):
        model.save_pretrained(tmp_path)
    assert model.config.quantization_config is other and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("saved", "group_size", "named"),
    [
        ("mxfp4", None, "mxfp4"),
        ("int4", 64, r"int4 \(groups of 64\)"),
        ("int8", None, "int8"),
        (None, None, "torch.float32"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"strict": False, "assign": True}], ids=str)
def test_a_state_dict_of_another_format_is_named(saved, group_size, named, options):
    source = quantized(saved, group_size=group_size) if saved else tiny_model("mixtral")
    model = copy.deepcopy(quantized("int4", group_size=32))
    message = rf"gate_up_proj is {named} in the state dict, but int4 \(groups of 32\) in the model"
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(source.state_dict(), **options)


@every_format
@pytest.mark.parametrize("how", ["copy", "assign", "to_empty"])
def test_a_state_dict_goes_through_safetensors(format, how):
    source, model = quantized(format), quantized(format)
    if how != "copy":
        model.model.layers.to("meta")
    if how == "to_empty":
        model.model.layers.to_empty(device="cpu")
    model.load_state_dict(load(save(source.state_dict())), assign=how == "assign")
    assert_same(model, source)
    for held in packed.packed_weights(experts_of(model), torch.empty(0)):
        # The same layout gets the same kernels.
        assert operand(held, "grc") == operand(quantize(held.dequantize(), format), "grc")


@every_format
def test_whatever_walks_the_tensors_meets_the_experts(format):
    source, first, second = (quantized(format) for _ in range(3))
    state = dict(source.named_parameters()) | dict(source.named_buffers())
    called = torch.func.functional_call(first, state, TOKENS, {"use_cache": False}, strict=True)
    assert torch.equal(called.logits, logits(source))
    for own, other in zip(second.parameters(), source.parameters(), strict=True):
        own.data = other.clone(memory_format=torch.contiguous_format)
    assert_same(second, source)


@every_format
def test_a_whole_model_is_pickled(format):
    experts, file = experts_of(quantized(format)), io.BytesIO()
    inputs = torch.randn(3, 64), torch.tensor([[0, 1]] * 3), torch.rand(3, 2)
    torch.save(experts, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(*inputs), experts(*inputs))
    with pytest.raises(RuntimeError, match=f"float32 in the state dict, but {format}"):
        loaded.load_state_dict(experts_of(tiny_model("mixtral")).state_dict())


@every_format
@pytest.mark.parametrize("how", ["cpu", "disk", "device_map"])
def test_accelerate_offloads_the_experts(tmp_path, format, how):
    accelerate = pytest.importorskip("accelerate")
    model = quantized(format)
    expected, cpu = logits(model), torch.device("cpu")
    if how == "cpu":
        accelerate.cpu_offload(model, cpu)
    elif how == "disk":
        accelerate.disk_offload(model, tmp_path, cpu)
    else:
        model.save_pretrained(tmp_path)
        rest = "model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"
        places = dict.fromkeys(rest, "cpu") | {"model.layers.0": "disk"}
        model = from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert torch.equal(logits(model), expected)
    assert all(tensor.is_meta for tensor in experts_of(model).state_dict().values())
