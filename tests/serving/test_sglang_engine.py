"""Small models in the real engine, against the same engine without the plug-in."""

import re
from pathlib import Path

import pytest
import torch
from harness import engine_runs, sglang_engine
from harness.engine_runs import (
    BATCHES,
    FORCED,
    PROMPTS,
    STEPS,
    assert_alike,
    assert_like_the_dequantized_model,
)
from harness.published import SGLANGS
from harness.published_models import dequantized_model, save_model
from harness.sglang_engine import WITNESS

pytestmark = pytest.mark.gpu

SMALL = {
    "context_length": 256,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "cuda_graph_max_bs_decode": 4,
    "cuda_graph_max_bs_prefill": 128,
    "mem_fraction_static": 0.9,
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "log_level": "info",
}
NEEDS = {
    "gptq with zeros": {"quantization": "moe_wna16"},
    "int8": {"quantization": "w8a8_int8"},
    "gpt-oss": {"moe_runner_backend": "triton", "disable_hybrid_swa_memory": True},
}
LIKE_STOCK = "bf16", "fp8", "compressed fp8", "int8"
"""The others' stock kernels take minutes to compile, or scale the activations otherwise."""
EAGER = {"disable_prefill_cuda_graph": True, "disable_decode_cuda_graph": True}


def variables(is_ours):
    return {"GEMM_DISPATCH_SGLANG": str(int(is_ours)), "SGLANG_HOST_IP": "127.0.0.1"}


def runs_of(kind, folder, *sides):
    save_model(kind, folder, has_shared_expert=False)
    common = SMALL | NEEDS.get(kind, {}) | {"model_path": str(folder), "disable_radix_cache": True}
    common["asked"] = BATCHES, FORCED, STEPS
    sides = [(is_ours, variables(is_ours), common | arguments) for is_ours, arguments in sides]
    return engine_runs.runs_of(Path(sglang_engine.__file__), folder, *sides)


@pytest.mark.parametrize("kind", LIKE_STOCK)
def test_log_probabilities_match_the_stock_engines(kind, tmp_path):
    assert_alike(*runs_of(kind, tmp_path, (True, {}), (False, EAGER)))


@pytest.mark.parametrize("kind", [kind for kind in SGLANGS if kind not in LIKE_STOCK])
def test_they_match_the_dequantized_models_before_and_after_a_reload(kind, tmp_path):
    (other := tmp_path / "other").mkdir()
    save_model(kind, other, has_shared_expert=False, seed=1)
    # With overlap, the last step of a finished request may still be running at the reload.
    (runs,) = runs_of(
        kind, tmp_path, (True, {"update": str(other), "disable_overlap_schedule": True})
    )
    for seed in range(2):
        assert_like_the_dequantized_model(runs[seed], kind, seed, WITNESS)


def test_compiled_with_piecewise_graphs(tmp_path):
    """SGLang replays them only for a request that asks for no log-probabilities."""
    prompts = [prompt[:length] for prompt in PROMPTS for length in range(40, 101, 10)]
    arguments = {"cuda_graph_backend_prefill": "tc_piecewise", "prompts": prompts}
    ((tokens,),) = runs_of("bf16", tmp_path, (True, arguments))
    assert re.search("Prefill batch.*cuda graph: True", (tmp_path / "log0").read_text())
    model = dequantized_model("bf16")
    logits = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
    shortfalls = logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]
    assert shortfalls.mean() < 0.025 * logits.std()


def test_a_completion_through_its_server(tmp_path):
    model = save_model("fp8", tmp_path, has_shared_expert=False)
    arguments = ["-m", "sglang.launch_server", f"--model-path={model}"]
    arguments += [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    engine_runs.check_a_completion(arguments, variables(True), model, "ready to roll")
