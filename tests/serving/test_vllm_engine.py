"""Small models in the real engine, against the same engine without the plug-in."""

import importlib.metadata
from pathlib import Path

import pytest
import torch
from harness import engine_runs
from harness.engine_runs import (
    BATCHES,
    FORCED,
    STEPS,
    assert_alike,
    assert_like_the_dequantized_model,
)
from harness.published import CONFIGS
from harness.published_models import save_model

pytestmark = pytest.mark.gpu

SCRIPT = Path(__file__).parents[1] / "harness/vllm_engine.py"
SMALL = {
    "max_model_len": 256,
    "max_num_seqs": 4,
    "gpu_memory_utilization": 0.03,
    "kv_cache_memory_bytes": 1 << 24,
    "enable_prefix_caching": False,
}
LIKE_STOCK = "bf16", "fp8", "compressed fp8", "int8", "int4", "gptq", "gpt-oss"
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}


def variables(is_ours, folder):
    own = {"GEMM_DISPATCH_VLLM": str(int(is_ours)), "VLLM_CACHE_ROOT": str(folder / "cache")}
    # vLLM would round its FP8 scales to powers of two, and so round every activation otherwise.
    return own | {"VLLM_USE_DEEP_GEMM_E8M0": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def runs_of(model, *sides):
    common = SMALL | {"model": str(model), "asked": (BATCHES, FORCED, STEPS)}
    sides = [(is_ours, variables(is_ours, model), common | more) for is_ours, more in sides]
    return engine_runs.runs_of(SCRIPT, model, *sides)


@pytest.mark.parametrize("kind", LIKE_STOCK)
def test_log_probabilities_match_the_stock_engines(kind, tmp_path):
    sides = (True, {"compilation_config": GRAPHS}), (False, {"enforce_eager": True})
    assert_alike(*runs_of(save_model(kind, tmp_path), *sides))


# vLLM cannot build the other layers of a model in GPTQ with zero points.
@pytest.mark.parametrize("kind", sorted(CONFIGS.keys() - {*LIKE_STOCK, "gptq with zeros"}))
def test_or_else_the_dequantized_models(kind, tmp_path):
    arguments = {"compilation_config": GRAPHS}
    ((run,),) = runs_of(save_model(kind, tmp_path, has_shared_expert=False), (True, arguments))
    assert_like_the_dequantized_model(run, kind)


def test_compiled_with_full_and_piecewise_graphs(tmp_path):
    if f"torch=={torch.__version__.partition('+')[0]}" not in importlib.metadata.requires("vllm"):
        pytest.skip("vLLM compiles only on the torch that it pins")
    both = {
        "mode": 3,
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "cudagraph_capture_sizes": [1, 4, 128],
    }
    sides = [(is_ours, {"compilation_config": both}) for is_ours in (True, False)]
    assert_alike(*runs_of(save_model("fp8", tmp_path), *sides))


def test_it_sleeps_wakes_and_reloads(tmp_path):
    arguments = {"compilation_config": GRAPHS, "enable_sleep_mode": True, "reloads": True}
    ((first, *later),) = runs_of(save_model("int4", tmp_path), (True, arguments))
    assert len(later) == 2 and all(torch.equal(run, first) for run in later)


def test_bf12_matches_the_stock_engine_and_reloads(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_FORMAT", "bf12")
    ours = True, {"compilation_config": GRAPHS, "reloads": True}
    runs = runs_of(save_model("bf16", tmp_path), ours, (False, {"enforce_eager": True}))
    (first, reloaded), (stock,) = runs
    assert "packed in bf12" in (tmp_path / "log0").read_text()
    assert_alike(first, stock)
    assert torch.equal(reloaded, first)


def test_a_completion_through_vllm_serve(tmp_path):
    model = save_model("fp8", tmp_path)
    arguments = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--enforce-eager"]
    arguments += [f"--{name}={value}" for name, value in SMALL.items() if value]
    environment = variables(True, tmp_path) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    engine_runs.check_a_completion(arguments, environment, model, "Application startup complete")
