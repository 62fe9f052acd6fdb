"""Files that each release wrote, in data/. They must always open, so never make them again."""

import copy
from pathlib import Path

import pytest
import torch

from gemm_dispatch import linear
from gemm_dispatch.torch_versions import is_at_least

DATA = Path(__file__).parents[1] / "data"

each_release = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])


@pytest.fixture
def stored():
    pytest.importorskip("transformers")
    import stored_model

    with torch.no_grad():
        yield stored_model


def read(name, release="0.1.0", weights_only=True):
    path = DATA / f"{name}_{release}.pt"
    return torch.load(path, weights_only=weights_only and is_at_least("2.4"))


def quantized(stored, case):
    from gemm_dispatch.integrations.transformers import quantize_experts

    model, (format, group_size) = stored.Model(), stored.BY_RELEASE["0.2.0"][case]
    quantize_experts(model, format, group_size=group_size)
    return model


def assert_logits(stored, model, expected):
    """Another processor may round an activation the other way."""
    logits = model(stored.TOKENS.to(model.embedding.weight.device)).cpu()
    assert ((logits - expected).norm(dim=(1, 2)) < 0.005 * expected.norm(dim=(1, 2))).all()


def test_tensors_open(device):
    cases = read("tensors")
    assert len(cases) == 5
    for name, case in cases.items():
        q, expected = case["tensor"].to(device), case["dequantized"]
        assert name.startswith(q.format) and (q.shape, q.dtype) == ((2, 5, 136), torch.bfloat16)
        assert torch.equal(q.dequantize(torch.float32).cpu(), expected)
        torch.testing.assert_close(linear(torch.eye(136, device=device), q[1]).cpu(), expected[1].T)


def test_tensors_of_0_2_open_in_every_format_and_group_size(device):
    cases = read("tensors", "0.2.0")
    assert len(cases) == 19
    for name, case in cases.items():
        q, expected = case["tensor"].to(device), case["dequantized"]
        assert (f"{q.format}_{q.group_size}", q.shape) == (name, (2, 5, 136))
        assert torch.equal(q.dequantize(torch.float32).cpu(), expected)
        product = linear(torch.eye(136, device=device), q[1]).cpu()
        # Quantising the identity, to multiply it, moves its ones by a rounding.
        torch.testing.assert_close(product, expected[1].T, rtol=1e-3, atol=1e-6)


@each_release
@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_load_strictly(device, stored, release, assign):
    cases = read("state_dicts", release)
    assert cases.keys() == stored.BY_RELEASE[release].keys()
    for name, case in cases.items():
        model = quantized(stored, name)
        model.load_state_dict(case["state"], strict=True, assign=assign)
        assert all(tensor.is_contiguous() for tensor in model.state_dict().values())
        assert_logits(stored, model.to(device), case["logits"])


def test_a_state_dict_of_another_format_is_named(stored):
    names = {"int4_128": r"int4 \(groups of 128\)", "int4_32": r"int4 \(groups of 32\)"}
    for saved, case in read("state_dicts").items():
        for own in stored.CASES.keys() - {saved}:
            message = (
                f"is {names.get(saved, saved)} in the state dict, but {names.get(own, own)} in"
            )
            with pytest.raises(RuntimeError, match=message):
                quantized(stored, own).load_state_dict(case["state"], strict=False)


@each_release
def test_a_whole_model_opens_moves_and_runs(device, stored, release):
    saved = read("model", release, weights_only=False)
    assert_logits(stored, copy.deepcopy(saved["model"]).float().to(device), saved["logits"])


def test_a_whole_model_has_todays_state_before_and_after_its_first_call(stored):
    saved, fresh = read("model", weights_only=False), stored.Model(0)
    fresh.layers.extend(quantized(stored, case).layers[0] for case in stored.CASES)
    fresh.load_state_dict(saved["model"].state_dict(), strict=True)
    assert_logits(stored, fresh, saved["logits"])
    assert_logits(stored, saved["model"], saved["logits"])
    saved["model"].load_state_dict(fresh.state_dict(), strict=True)
    assert saved["model"].layers[0].config.quantization_config["quant_method"] == "gemm_dispatch"


def test_a_whole_model_takes_a_state_dict_of_its_own_time(stored):
    model, case = read("model", weights_only=False)["model"], read("state_dicts")["mxfp4"]
    del model.layers[:-1]
    model.load_state_dict(case["state"], strict=True)
    assert_logits(stored, model, case["logits"])


def test_bf12_opens_as_a_tensor_and_as_a_state_dict(device, stored):
    from gemm_dispatch.integrations.transformers import quantize_experts

    saved, model = read("bf12", "0.2.0"), stored.Model()
    eye = torch.eye(136, dtype=torch.bfloat16, device=device)
    assert torch.equal(saved["tensor"].dequantize(), saved["dequantized"])
    assert torch.equal(linear(eye, saved["tensor"].to(device)[1]).cpu(), saved["dequantized"][1].T)
    quantize_experts(model, "bf12")
    model.load_state_dict(saved["state_dict"])
    assert_logits(stored, model.to(device), saved["logits"])


def test_a_saved_folder_opens_with_its_experts_and_linears_packed(stored):
    from transformers import AutoModelForCausalLM

    from gemm_dispatch.integrations.transformers import load_model, packed

    folder = DATA / "pretrained_0.2.0"
    expected = torch.load(folder / "logits.pt")
    for load in (load_model, AutoModelForCausalLM.from_pretrained):
        model = load(folder)
        assert sum(map(packed.is_packed, model.modules())) == 5
        torch.testing.assert_close(model(stored.TOKENS[None]).logits, expected, rtol=0, atol=1e-4)
