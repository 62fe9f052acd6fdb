"""Times vLLM's offline engine on a model, as it comes and with GEMM_DISPATCH_VLLM=1.

Each side starts in a process of its own, with empty caches of compiled code.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import importlib.util
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import random_qwen
from benchmarks.summary import table

SIDES = {"gemm_dispatch": "1", "stock": "0"}
BATCHES, PROMPT, PREFILL = (1, 16, 128), 64, 4096
SHORT, LONG = 8, 104
"""A step of decode is the difference between making so many tokens, over that of the counts."""
START, PEAK = "start-up, s", "peak memory, GB"

Figures = dict[str, float]


def measure(side: str, options: dict[str, Any], rounds: int) -> Figures:
    with tempfile.TemporaryDirectory() as caches:
        os.environ["GEMM_DISPATCH_VLLM"] = SIDES[side]
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        for name in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[name] = str(Path(caches, name))
        import vllm

        if options["model"] in random_qwen.MODELS:
            options = random_qwen.engine_options(options["model"], Path(caches)) | {
                name: value for name, value in options.items() if name != "model"
            }
        start = time.perf_counter()
        engine = vllm.LLM(**options)
        start_s = time.perf_counter() - start
        if side != "stock" and not all(engine.apply_model(_has_our_experts)):
            raise RuntimeError("no layer is gemm_dispatch's; the log above says why")
        speeds = _speeds(engine, rounds)
        peak = max(engine.apply_model(lambda _: torch.cuda.max_memory_allocated()))
        return speeds | {START: start_s, PEAK: peak / 1e9}


def _has_our_experts(model: torch.nn.Module) -> bool:
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    classes = (getattr(method, "experts_cls", None) or object for method in methods)
    return any(each.__module__.startswith("gemm_dispatch") for each in classes)


def _speeds(engine: Any, rounds: int) -> Figures:
    import vllm

    vocabulary = engine.llm_engine.model_config.get_vocab_size()

    def seconds(batch: int, prompt: int, new: int) -> float:
        ids = torch.randint(vocabulary, (batch, prompt), generator=torch.Generator().manual_seed(0))
        prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, detokenize=False
        )
        start = time.perf_counter()
        engine.generate(prompts, greedy, use_tqdm=False)
        return time.perf_counter() - start

    speeds = {}
    for batch in BATCHES:
        seconds(batch, PROMPT, SHORT)
        spans = [
            seconds(batch, PROMPT, LONG) - seconds(batch, PROMPT, SHORT) for _ in range(rounds)
        ]
        speeds[f"batch {batch}"] = batch * (LONG - SHORT) / statistics.median(spans)
    _, *spans = (seconds(1, PREFILL, 1) for _ in range(1 + 2 * rounds))
    return speeds | {f"prefill of {PREFILL}": PREFILL / statistics.median(spans)}


def report(ours: Figures, stock: Figures) -> str:
    lines = [["", "stock", "gemm_dispatch", "ratio"]]
    for name, theirs in stock.items():
        lines.append([name, f"{theirs:.1f}", f"{ours[name]:.1f}", f"{ours[name] / theirs:.3f}"])
    return table(lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    built_in = ", ".join(random_qwen.MODELS)
    parser.add_argument(
        "model", help=f"a name or folder for vLLM; or, with random weights, {built_in}"
    )
    parser.add_argument(
        "--engine", type=json.loads, default={}, metavar="JSON", help="more arguments of vllm.LLM"
    )
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    args = parser.parse_args(argv)
    if not isinstance(args.engine, dict):
        parser.error("--engine takes a JSON object")
    if not importlib.util.find_spec("vllm"):
        parser.error("vLLM is not installed")
    options = {
        "model": args.model,
        "max_model_len": PREFILL + 256,
        "max_num_seqs": max(BATCHES),
        "max_num_batched_tokens": 2 * PREFILL,
        "enable_prefix_caching": False,
        "skip_tokenizer_init": True,
    } | args.engine

    figures, fresh = [], multiprocessing.get_context("spawn")
    for side in SIDES:
        with concurrent.futures.ProcessPoolExecutor(1, fresh) as process:
            figures.append(process.submit(measure, side, options, args.rounds).result())
    print(f"{args.model} on {torch.cuda.get_device_name()}. Speeds are tokens a second.\n")
    print(report(*figures))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
