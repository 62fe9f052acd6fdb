"""Small models in the real engine, against the same engine without the plug-in."""

import importlib.metadata
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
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
OURS = "gemm_dispatch runs 1 of 1 expert layers"
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
LIMIT_S = 300


def variables(is_ours, folder):
    own = {"GEMM_DISPATCH_VLLM": str(int(is_ours)), "VLLM_CACHE_ROOT": str(folder / "cache")}
    # vLLM would round its FP8 scales to powers of two, and so round every activation otherwise.
    own |= {"VLLM_USE_DEEP_GEMM_E8M0": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    return os.environ | own | {"PYTHONSAFEPATH": "1"}


def runs_of(model, *sides):
    """Starts an engine for each `(is_ours, arguments)`, all at once."""
    started = []
    for at, (is_ours, arguments) in enumerate(sides):
        result, log = model / f"result{at}", model / f"log{at}"
        text = json.dumps(SMALL | {"model": str(model)} | arguments)
        with log.open("w") as file:
            options = {"env": variables(is_ours, model), "stdout": file, "stderr": file}
            process = subprocess.Popen([sys.executable, SCRIPT, text, result], **options)
        started.append((is_ours, process, result, log))
    try:
        for is_ours, process, _, log in started:
            assert process.wait(LIMIT_S) == 0, log.read_text()[-6000:]
            assert (OURS in log.read_text()) == is_ours, log.read_text()[-6000:]
    finally:
        for _, process, *_ in started:
            process.kill()
    return [torch.tensor(json.loads(result.read_text())) for *_, result, _ in started]


def assert_alike(ours, stock):
    assert stock.std() > 1 and (ours - stock).abs().mean() < 0.015 * stock.std()


@pytest.mark.parametrize("kind", CONFIGS)
def test_log_probabilities_match_the_stock_engines(kind, tmp_path):
    sides = (True, {"compilation_config": GRAPHS}), (False, {"enforce_eager": True})
    assert_alike(*runs_of(save_model(kind, tmp_path), *sides))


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
    arguments = {"compilation_config": GRAPHS, "enable_sleep_mode": True}
    ((first, *later),) = runs_of(save_model("int4", tmp_path), (True, arguments))
    assert len(later) == 2 and all(torch.equal(run, first) for run in later)


def test_a_completion_through_vllm_serve(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model, log = save_model("fp8", tmp_path), tmp_path / "log"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--enforce-eager"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += [f"--{name}={value}" for name, value in SMALL.items() if value]
    with log.open("w") as file:
        environment = variables(True, tmp_path) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + LIMIT_S
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        body = json.dumps({"prompt": "w5 w6 w7", "max_tokens": 6, "ignore_eos": True}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=LIMIT_S) as reply:
            assert json.load(reply)["usage"]["completion_tokens"] == 6
    finally:
        server.terminate()
        server.wait(LIMIT_S)
    assert OURS in log.read_text()
