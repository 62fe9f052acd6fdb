"""Times `generate` on Qwen3-30B-A3B layers with random weights, beside transformers' grouped_mm.

Prefill is a `generate` of one token from a batch of long prompts. Decode is the time between the
tokens of one sequence. Both are wall-clock times of the whole model.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

import gemm_dispatch.integrations.transformers  # noqa: F401
from benchmarks.random_qwen import SIZES as QWEN3_30B_A3B
from gemm_dispatch.problem import Device

STOCK, OURS = "grouped_mm", "gemm_dispatch"
TINY = QWEN3_30B_A3B | {
    "vocab_size": 512,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "head_dim": 16,
    "num_experts": 32,
    "moe_intermediate_size": 32,
}
DECODE_PROMPT = 16
MAX_LOGIT_ERROR = 0.05
"""Relative, in the norm of the worst token's logits."""


def random_model(sizes: dict[str, Any], layers: int, device: torch.device) -> Any:
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=layers, eos_token_id=None)
    auto_model: Any = transformers.AutoModelForCausalLM
    with device:
        model = auto_model.from_config(config, dtype=torch.bfloat16)
    # With the stock values, attention's average over the prompt drowns each token's embedding, and
    # all tokens choose the same few experts. These keep the variance, and attention a small part.
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            std = 1.0 if "embed_tokens" in name else weight.shape[-1] ** -0.5
            weight.detach().normal_(std=std / 4 if "o_proj" in name else std)
    return model.eval()


def require_same_logits(model: Any, prompts: Tensor) -> float:
    """Both runs take the first one's routing: rounding flips some tokens' last expert."""
    routing: dict[object, tuple[Tensor, ...]] = {}

    def pin_routing(experts: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0], *routing.setdefault(experts, inputs[1:])

    def logits(implementation: str) -> Any:
        model.set_experts_implementation(implementation)
        return model(prompts, logits_to_keep=64, use_cache=False).logits.float()

    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(pin_routing))
        stock, ours = logits(STOCK), logits(OURS)
    error = float(((ours - stock).norm(dim=-1) / stock.norm(dim=-1)).max())
    if not error <= MAX_LOGIT_ERROR:
        raise SystemExit(f"on {list(prompts.shape)} tokens, the logits differ by {error:.1%}")
    return error


def watch_experts(model: Any, work: Callable[[], object]) -> list[tuple[str, Tensor]]:
    """The implementation and the ids of each call that `work` makes to the last experts."""
    seen: list[tuple[str, Tensor]] = []
    with model.model.layers[-1].mlp.experts.register_forward_pre_hook(
        lambda module, inputs: seen.append((module.config._experts_implementation, inputs[1]))
    ):
        work()
    return seen


def generate(model: Any, prompts: Tensor, tokens: int, **options: Any) -> None:
    mask = torch.ones_like(prompts)
    model.generate(prompts, attention_mask=mask, max_new_tokens=tokens, do_sample=False, **options)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def prefill_ms(model: Any, prompts: Tensor) -> float:
    start = now(prompts.device)
    generate(model, prompts, 1)
    return 1e3 * (now(prompts.device) - start)


def decode_ms(model: Any, prompt: Tensor, steps: int) -> float:
    """From the second token on, which leaves out the prefill and `generate`'s own set-up."""
    times = []

    def stamp(ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[1] - prompt.shape[1] in (1, steps + 1):
            times.append(now(prompt.device))
        return scores

    generate(model, prompt, steps + 2, logits_processor=[stamp])
    return 1e3 * (times[1] - times[0]) / steps


def race(name: str, model: Any, lap: Callable[[], float], rounds: int) -> None:
    """Prints a row of medians. The first lap of each contestant warms it up."""
    ran, times = {}, {STOCK: list[float](), OURS: list[float]()}
    for implementation in times:
        model.set_experts_implementation(implementation)
        ran[implementation] = watch_experts(model, lap)[-1][0]
    for index in range(rounds):
        for implementation in (OURS, STOCK) if index % 2 else (STOCK, OURS):
            model.set_experts_implementation(implementation)
            times[implementation].append(lap())
    stock, ours = (statistics.median(laps) for laps in times.values())
    cells = (
        f"{statistics.median(laps):.2f} ({min(laps):.2f}–{max(laps):.2f}) | {ran[implementation]}"
        for implementation, laps in times.items()
    )
    print(f"| {name} | {' | '.join(cells)} | {stock / ours:.2f} |", flush=True)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--batch", type=int, default=4, help="prompts in a prefill")
    parser.add_argument("--length", type=int, default=2048, help="tokens in each")
    parser.add_argument("--steps", type=int, default=24, help="tokens in a lap of decoding")
    parser.add_argument("--rounds", type=int, default=9, help="laps to take the median of")
    parser.add_argument("--tiny", action="store_true", help="narrow layers, which suit a CPU")
    options = parser.parse_args(argv)
    for name in ("layers", "batch", "length", "steps", "rounds"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1, got {getattr(options, name)}")
    device, sizes = Device.current(), TINY if options.tiny else QWEN3_30B_A3B
    if not device.is_cuda and not options.tiny:
        parser.error("there is no CUDA device; --tiny runs on the CPU")

    torch.manual_seed(0)
    model = random_model(sizes, options.layers, device.handle)
    draw = functools.partial(torch.randint, sizes["vocab_size"], device=device.handle)
    prompts, prompt = draw((options.batch, options.length)), draw((1, DECODE_PROMPT))
    print(
        f"{options.layers} {'tiny' if options.tiny else 'Qwen3-30B-A3B'} layers, bfloat16, "
        f"{device.name}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    long_error = require_same_logits(model, prompts)
    short_error = require_same_logits(model, prompt[:, :1])
    print(f"logits differ by {long_error:.1%} in prefill, and {short_error:.1%} on one token")
    _, ids = watch_experts(model, functools.partial(prefill_ms, model, prompts))[0]
    rows = ids.flatten().bincount(minlength=sizes["num_experts"])
    print(f"the last layer's experts get from {rows.min()} to {rows.max()} rows in prefill\n")

    print(f"| Phase | {STOCK}, ms | ran as | {OURS}, ms | ran as | Speed-up |")
    print("| --- | --: | --- | --: | --- | --: |")
    prefill = functools.partial(prefill_ms, model, prompts)
    race(f"prefill of {options.batch}×{options.length}", model, prefill, options.rounds)
    decode = functools.partial(decode_ms, model, prompt, options.steps)
    race("decode, per token", model, decode, options.rounds)


if __name__ == "__main__":
    main()
