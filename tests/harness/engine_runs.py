"""Engines and servers in processes of their own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import torch

from harness.published_models import dequantized_model

OURS = "gemm_dispatch runs 1 of 1 expert layers"
LIMIT_S = 300
PROMPTS = torch.randint(512, (4, 100), generator=torch.Generator().manual_seed(0)).tolist()
BATCHES, FORCED, STEPS = (PROMPTS[:1], PROMPTS), 7, 8
"""Decode is made to repeat one token, alone and in a batch."""


@contextlib.contextmanager
def _started(command, variables, log):
    with log.open("w") as file:
        options = {"env": os.environ | variables | {"PYTHONSAFEPATH": "1"}, "stdout": file}
        process = subprocess.Popen(command, stderr=file, start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
        process.wait()


def runs_of(script, folder, *sides):
    """Starts `script` for each `(is_ours, variables, arguments)`, all at once."""
    with contextlib.ExitStack() as stack:
        started = []
        for at, (is_ours, variables, arguments) in enumerate(sides):
            result, log = folder / f"result{at}", folder / f"log{at}"
            command = [sys.executable, script, json.dumps(arguments), result]
            process = stack.enter_context(_started(command, variables, log))
            started.append((is_ours, process, result, log))
        for is_ours, process, _, log in started:
            assert process.wait(LIMIT_S) == 0, log.read_text()[-6000:]
            assert (OURS in log.read_text()) == is_ours, log.read_text()[-6000:]
    return [torch.tensor(json.loads(result.read_text())) for *_, result, _ in started]


def assert_alike(ours, expected, tolerance=0.015):
    assert expected.std() > 1 and (ours - expected).abs().mean() < tolerance * expected.std()


@torch.no_grad()
def assert_like_the_dequantized_model(ours, kind, seed=0, witness=None):
    """At a step of decode, `ours` may have the log-probability of `witness` less `FORCED`'s."""
    model, found = dequantized_model(kind, seed), []
    for prompt in (prompt for batch in BATCHES for prompt in batch):
        ids = torch.tensor(prompt + [FORCED] * STEPS)
        scores = model(ids[None, :-1]).logits[0].log_softmax(-1)
        found.append(chosen := scores.gather(1, ids[1:, None])[:, 0])
        if witness:
            chosen[-STEPS:] = scores[-STEPS:, witness] - chosen[-STEPS:]
    assert_alike(ours, torch.cat(found), 0.06 if "8" in kind else 0.025)


def check_a_completion(arguments, variables, folder, is_ready):
    """`arguments` of Python start a server, which logs `is_ready`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, *arguments, "--host=127.0.0.1", f"--port={port}"]
    with _started(command, variables, log := folder / "log") as server:
        deadline = time.monotonic() + LIMIT_S
        while is_ready not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        body = {"model": str(folder), "prompt": "w5 w6 w7", "max_tokens": 6, "ignore_eos": True}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=LIMIT_S) as reply:
            assert json.load(reply)["usage"]["completion_tokens"] == 6
    assert OURS in log.read_text()
