"""Every family of experts that transformers has, against its own forward."""

import importlib
import re
import types
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

from harness.checkpoints import assert_close_logits, logits, publish  # noqa: E402
from harness.tiny_models import (  # noqa: E402
    WIDTH,
    E,
    H,
    assert_close,
    randomise,
    routing,
    run_as,
    seeded_inference,  # noqa: F401
    spy_on_fused_moe,
)
from transformers.quantizers.base import HfQuantizer  # noqa: E402

from gemm_dispatch.integrations.transformers.adapted import adapt, foreign_experts  # noqa: E402

CLASSES = [
    (path.parent.name, name)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"\n@use_experts_implementation.*\nclass (\w+)", path.read_text("utf-8"))
]


class AnyConfig:
    """Has whatever an experts module asks for."""

    hidden_size, moe_latent_size, swiglu_limit, swiglu_alpha = H, None, 1.5, 1.3
    hidden_act, hidden_activation, mlp_hidden_act = "silu", "gelu_pytorch_tanh", "relu2"

    def __getattr__(self, name):
        return WIDTH if "size" in name else E


@pytest.mark.skipif(not transformers.__version__.startswith("5.17"), reason="later ones add gates")
def test_every_swappable_family_is_fused(monkeypatch):
    assert len(CLASSES) > 50
    fused = spy_on_fused_moe(monkeypatch)
    for family, name in CLASSES:
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        experts, inputs = randomise(getattr(module, name)(AnyConfig())), routing(7, "cpu")
        fused.clear()
        assert_close(run_as("gemm_dispatch", experts, *inputs), run_as("eager", experts, *inputs))
        assert fused, name


@pytest.mark.parametrize(
    ("family", "settings"), [("llama4", {}), ("llama4", {"hidden_act": "mish"}), ("step3p7", {})]
)
def test_from_pretrained_reaches_experts_that_it_cannot_swap(
    tmp_path, device, monkeypatch, family, settings
):
    reference = publish(tmp_path, family, "plain", stacked=True, **settings)
    model = type(reference).from_pretrained(tmp_path, experts_implementation="gemm_dispatch")
    fused = spy_on_fused_moe(monkeypatch)
    assert_close_logits(model.to(device), reference, 1e-3)
    assert bool(fused) != bool(settings)
    assert model.state_dict().keys() == reference.state_dict().keys()


def test_a_quantiser_can_still_put_its_own_experts_into_llama_4(tmp_path):
    model = publish(tmp_path, "llama4", "plain", stacked=True)
    adapt(model)
    quantizer = types.SimpleNamespace(
        quantization_config=types.SimpleNamespace(quant_method="compressed-tensors")
    )
    HfQuantizer._convert_model_for_quantization(quantizer, model)
    assert foreign_experts(model) == "SequentialLlama4TextExperts"
    assert logits(randomise(model.to_empty(device="cpu"))).shape == (20, 64)
