"""Models that came from a published checkpoint, saved in our layout and opened again."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from harness.checkpoints import logits, publish, save_tensors  # noqa: E402
from harness.layouts import LAYOUTS, Layout  # noqa: E402
from harness.tiny_models import seeded_inference  # noqa: E402, F401
from safetensors.torch import load  # noqa: E402

from gemm_dispatch.integrations.transformers import load_model, quantize_experts  # noqa: E402

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def with_packed_linears(folder, layout):
    """Its experts are plain."""
    publish(
        folder, "qwen3_moe", Layout(LAYOUTS["plain"].pack, LAYOUTS[layout].stated), dense=layout
    )
    return load_model(folder)


@pytest.mark.parametrize(
    ("family", "layout", "config"),
    [
        ("gpt_oss", "gpt-oss's MXFP4", transformers.Mxfp4Config),
        ("qwen3_moe", "FP8 blocks", transformers.FineGrainedFP8Config),
    ],
)
def test_one_that_transformers_dequantised_is_quantised_and_saved(tmp_path, family, layout, config):
    pytest.importorskip("accelerate")
    publish(tmp_path, family, layout, stacked=family == "gpt_oss")
    options = {"quantization_config": config(dequantize=True), "dtype": "bfloat16"}
    model = from_pretrained(tmp_path, **options)
    quantize_experts(model, "mxfp4")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4", "gemma4"])
def test_only_the_language_model_is_quantised(tmp_path, family):
    model = publish(tmp_path, family, "plain", stacked=True)
    quantize_experts(getattr(model, "language_model", None) or model.model.language_model, "int4")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "saved")), logits(model))


def test_a_packed_linear_refuses_a_state_dict_of_another_format(tmp_path):
    model = with_packed_linears(tmp_path / "int4", "compressed W4A16")
    other = with_packed_linears(tmp_path / "mxfp4", "compressed MXFP4")
    expected = logits(model)
    with pytest.raises(RuntimeError, match="packed_weight is mxfp4 in the state dict, but int4"):
        model.load_state_dict(other.state_dict(), strict=False)
    assert torch.equal(logits(model), expected)


def test_plain_experts_beside_packed_linears_are_not_called_quantised(tmp_path):
    with_packed_linears(tmp_path, "AWQ").save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="takes a format by quantize_experts"):
        load_model(tmp_path / "saved", format="int4")


@pytest.mark.parametrize(
    ("renamed", "message"),
    [
        (("int4_zp", "int3"), "is saved as int3, which this gemm_dispatch lacks"),
        (("q_proj.w_scales", "q_proj.lost"), r"lacks scales for .*q_proj\.packed_weight"),
    ],
)
def test_a_damaged_or_newer_one_is_named(tmp_path, renamed, message):
    with_packed_linears(tmp_path, "AWQ").save_pretrained(saved := tmp_path / "saved")
    tensors = load((saved / "model.safetensors").read_bytes())
    save_tensors({key.replace(*renamed): tensor for key, tensor in tensors.items()}, saved)
    with pytest.raises(ValueError, match=message):
        from_pretrained(saved)
