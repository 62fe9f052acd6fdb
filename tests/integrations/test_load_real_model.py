"""Granite's experts, packed by compressed-tensors. It is opt-in, as it takes minutes and 15 GB."""

import json
import os
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from harness.checkpoints import pack_stack, save_tensors  # noqa: E402
from harness.layouts import by_compressed_tensors  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from benchmarks.perplexity import MODEL, figures, log_probabilities, read_passages  # noqa: E402
from gemm_dispatch.integrations.transformers import load_model  # noqa: E402

BOOK = os.environ.get("TEST_REAL_TEXT")


@pytest.mark.skipif(not BOOK, reason="TEST_REAL_TEXT names a plain-text book")
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "NVFP4A16", "FP8_DYNAMIC"])
def test_granite_packed_by_compressed_tensors(tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    source = Path(pytest.importorskip("huggingface_hub").snapshot_download(MODEL))
    layout, passages = by_compressed_tensors(preset), read_passages(Path(BOOK), MODEL, 2, 1024)
    exact, tensors = load_file(source / "model.safetensors"), {}
    for key, weights in exact.items():
        own = {key: weights}
        if weights.dim() == 3:
            own, exact[key] = pack_stack(layout, key, weights.float(), False, stacked=False)
        tensors |= own
    save_tensors(tensors, tmp_path)
    fields = json.loads((source / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(fields | {"quantization_config": layout.stated})
    )

    config = transformers.AutoConfig.from_pretrained(source)
    dequantised = transformers.GraniteMoeForCausalLM.from_pretrained(
        None, config=config, state_dict=exact, dtype=torch.float32, experts_implementation="eager"
    )
    expected = log_probabilities(dequantised, passages)
    del dequantised, exact, tensors
    ours = log_probabilities(load_model(tmp_path, dtype=torch.float32), passages)
    for name, each in (("dequantised", expected), ("loaded", ours)):
        print(f"\n{preset}, {name}: {figures(each, expected, passages)}")
    gap = (ours - expected).gather(-1, passages[:, 1:, None]).mean().abs()
    assert gap < (0.02 if "FP8" in preset else 0.003)  # FP8's activations are quantised too
