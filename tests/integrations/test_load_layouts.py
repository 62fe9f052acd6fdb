"""`load_model` on every publisher's layout, against the model that the tensors stand for."""

import json
import re
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from harness.checkpoints import assert_close_logits, logits, publish  # noqa: E402
from harness.layouts import LAYOUTS, Layout, by_compressed_tensors  # noqa: E402
from harness.tiny_models import experts_of, seeded_inference, spy_on_fused_moe  # noqa: E402, F401

from gemm_dispatch.formats import FORMATS  # noqa: E402
from gemm_dispatch.integrations.transformers import layer, load_model, packed, quantize_experts  # noqa: E402
from gemm_dispatch.integrations.transformers.linear import PackedLinear  # noqa: E402

PAGE = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text(encoding="utf-8")
ROWS = re.findall(
    r"^\| [^|]+ \| `(\w+)` \| ([^|]+) \| (?:`(\w+)` )?\| ([^|]+) \|$", PAGE, re.MULTILINE
)
OTHERS = {"DeepSeek's FP4": "DeepSeek's FP8", "gpt-oss's MXFP4": None}
"""The layout of the other linear layers, where it is not the experts'."""


def assert_same_weights(model, reference, rtol=1e-6):
    """Returns the formats that the experts have."""
    formats = set()
    for path, module in model.named_modules():
        plain = reference.get_submodule(path) if packed.is_packed(module) else None
        if isinstance(module, PackedLinear):
            torch.testing.assert_close(module.weight, plain.weight, rtol=rtol, atol=0)
        elif plain is not None:
            for name in layer.projection_names(module):
                ours, expected = packed.held(module, name, torch.float32), getattr(plain, name)
                expected, width = expected.mT if module.is_transposed else expected, ours.shape[1]
                weights = ours.dequantize()[..., : expected.shape[2]]
                if width != expected.shape[1]:  # each half is padded
                    halves = weights.unflatten(1, (2, -1))
                    weights = halves[:, :, : expected.shape[1] // 2].flatten(1, 2)
                torch.testing.assert_close(weights, expected, rtol=rtol, atol=0)
                formats.add(ours.format)
    return formats


def tolerance(formats):
    return 0.15 if any(FORMATS[format].input_format for format in formats) else 1e-4


def assert_close_experts(model, reference, tolerance):
    """On their own, since in some models they make little of the logits."""
    path, experts = packed.experts_in(model).popitem()
    plain = reference.get_submodule(path)
    hidden = torch.randn(9, plain.down_proj.shape[1 + experts.is_transposed])
    weights, ids = torch.rand(9, len(plain.down_proj)).topk(2)
    expected = plain(hidden, ids, weights)
    assert (experts(hidden, ids, weights) - expected).norm() < tolerance * expected.norm()


def assert_saves_and_loads(model, folder):
    model.save_pretrained(folder)
    loaded, report = load_model(folder, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.get_memory_footprint() == model.get_memory_footprint()


def test_the_whole_table_is_read():
    assert (
        len(ROWS) == len(re.findall(r"\| (fused|not in transformers) \|$", PAGE, re.MULTILINE)) > 30
    )


@pytest.mark.parametrize(("family", "layout", "format", "path"), ROWS)
def test_the_table_of_models_is_true(tmp_path, monkeypatch, family, layout, format, path):
    layout, stacked = layout.removesuffix(", stacked"), layout.endswith(", stacked")
    if path != "fused" and family in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is newer than the table")
    is_known = family in transformers.CONFIG_MAPPING
    options = {"stacked": stacked, "dense": OTHERS.get(layout, layout)}
    reference = publish(tmp_path, family if is_known else "deepseek_v3", layout, **options)
    if not is_known:
        fields = json.loads((tmp_path / "config.json").read_text()) | {"model_type": family}
        (tmp_path / "config.json").write_text(json.dumps(fields))
    if path != "fused":
        with pytest.raises(ValueError, match=f"model type `{family}`"):
            load_model(tmp_path)
        return

    model, report = load_model(tmp_path, output_loading_info=True)
    assert not any(report.values())
    formats, fused = assert_same_weights(model, reference), spy_on_fused_moe(monkeypatch)
    assert formats == {format} - {""}
    assert_close_logits(
        model, reference, tolerance(formats | {"int8"} if OTHERS.get(layout) else formats)
    )
    assert fused
    if family != "llama4":  # whose own experts are called otherwise
        assert_close_experts(model, reference, tolerance(formats))
    if format:
        assert_saves_and_loads(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("family", "layout", "format", "options"),
    [
        ("gpt_oss", "gpt-oss's MXFP4", "mxfp4", {"stacked": True}),
        ("qwen3_moe", "GPTQ", "int4", {}),
    ],
)
def test_published_experts_can_take_fp8_activations(tmp_path, family, layout, format, options):
    reference = publish(tmp_path, family, layout, **options)
    model = load_model(tmp_path, input_format="fp8")
    formats = assert_same_weights(model, reference)
    assert formats == {f"{format}_fp8"}
    assert_close_experts(model, reference, tolerance(formats))
    assert_saves_and_loads(model, tmp_path / "saved")
    with pytest.raises(ValueError, match="keeps the input_format that it had"):
        load_model(tmp_path / "saved", input_format="fp8")


def test_a_checkpoint_that_asks_for_fp8_activations_can_do_without(tmp_path):
    reference = publish(tmp_path, "deepseek_v4", "DeepSeek's FP4", dense="DeepSeek's FP8")
    model = load_model(tmp_path, input_format="plain")
    assert assert_same_weights(model, reference) == {"mxfp4"}
    assert_close_experts(model, reference, tolerance(["mxfp4"]))


def test_plain_experts_can_be_quantised_for_fp8_activations(tmp_path):
    reference = publish(tmp_path, "qwen3_moe", "plain")
    model = load_model(tmp_path, format="int4", group_size=64, input_format="fp8")
    quantize_experts(reference, "int4", group_size=64, input_format="fp8")
    assert packed.layout_of(experts_of(model), "down_proj")[:2] == ("int4_fp8", 64)
    assert torch.equal(logits(model), logits(reference))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("plain", "input_format needs a format"),
        ("AWQ", "input_format must be None or 'plain' for int4_zp"),
    ],
)
def test_an_input_format_is_never_ignored(tmp_path, layout, message):
    publish(tmp_path, "qwen3_moe", layout)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, input_format="fp8")


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in (*OTHERS, "plain")])
def test_every_layout_of_experts_and_linear_layers(tmp_path, layout):
    reference = publish(tmp_path, "qwen3_moe", layout, dense=layout)
    model = load_model(tmp_path)
    (format,) = assert_same_weights(model, reference)
    assert sum(isinstance(module, PackedLinear) for module in model.modules()) == 4
    assert_close_logits(model, reference, tolerance([format]))
    assert_saves_and_loads(model, tmp_path / "saved")


@pytest.mark.parametrize(
    "layout", ["FP8 blocks, ue8m0", "ModelOpt FP8", "AWQ", "compressed NVFP4", "compressed MXFP4"]
)
def test_half_precision_on_the_device(tmp_path, device, layout):
    pytest.importorskip("accelerate")
    reference = publish(tmp_path, "qwen3_moe", layout, dense=layout)
    model = load_model(tmp_path, dtype="bfloat16", device_map=device)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device.type}
    assert_close_logits(model, reference, 0.15 if "FP8" in layout else 0.04)


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        *[("W4A16", "int4"), ("W4A16_ASYM", "int4_zp"), ("W8A8", "int8"), ("W8A16", "int8")],
        *[("FP8", "fp8"), ("FP8_DYNAMIC", "fp8"), ("FP8_BLOCK", "fp8_block")],
        *[("MXFP4A16", "mxfp4"), ("NVFP4", "nvfp4")],
    ],
)
def test_what_compressed_tensors_itself_packs(tmp_path, preset, format):
    least = "0.20" if preset == "FP8_BLOCK" else "0.17"  # 0.17 itself fails to pack blocks
    pytest.importorskip("compressed_tensors", minversion=least)
    changes = {"strategy": "channel", "group_size": None} if preset == "W8A16" else {}
    reference = publish(tmp_path, "qwen3_moe", by_compressed_tensors(preset, **changes))
    # It reads NVFP4 into bf16.
    rtol = 2**-7 if format == "nvfp4" else 0
    assert assert_same_weights(load_model(tmp_path), reference, rtol) == {format}


def test_nvfp4_experts_in_a_checkpoint_that_was_fp8(tmp_path):
    listed = {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}}
    stated = LAYOUTS["DeepSeek's FP8"].stated | {"quant_algo": "MIXED_PRECISION"}
    stated |= {"quantized_layers": listed, "ignore": ["*.attn.*", "*.ffn.shared_experts.*"]}
    layout = Layout(LAYOUTS["ModelOpt NVFP4"].pack, stated)
    reference = publish(tmp_path, "deepseek_v4", layout, dense="DeepSeek's FP8")
    model = load_model(tmp_path)
    assert assert_same_weights(model, reference) == {"nvfp4"}
    assert "fp8_block_ue8m0" in repr(model.model.layers[0].self_attn.q_a_proj)


@pytest.mark.parametrize("family", ["llama4", "granitemoe"])
def test_plain_experts_one_by_one_where_transformers_expects_a_stack(tmp_path, family):
    reference = publish(tmp_path, family, "plain")
    model = load_model(tmp_path)
    assert_close_logits(model, reference, 1e-4)
    assert not packed.is_packed(experts_of(model))
    assert not hasattr(model.config, "quantization_config")
