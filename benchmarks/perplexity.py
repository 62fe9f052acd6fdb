"""Measures what quantising its experts costs a real model, in each format, on a text."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.record_routing import MODEL, read_passages
from gemm_dispatch import quantize
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.integrations.transformers import packed, quantize_experts
from gemm_dispatch.integrations.transformers.layer import plain_weights, projection_names
from gemm_dispatch.tune.jobs.shapes import FLOATS, dtype_named

# By label: the format and the group size.
CHOICES: dict[str, tuple[str, int | None]] = {name: (name, None) for name in FORMATS}
CHOICES["int4-g32"] = ("int4", 32)
IMPLEMENTATIONS = "eager", "grouped_mm"


def log_probabilities(model: Any, passages: Tensor) -> Tensor:
    """`[passages, length - 1, vocabulary]`: what the model expects after each token."""
    with torch.inference_mode():
        logits: Tensor = model(passages.to(model.device), use_cache=False).logits
        return logits[:, :-1].log_softmax(dim=-1, dtype=torch.float32).cpu()


def figures(ours: Tensor, plain: Tensor, passages: Tensor) -> str:
    perplexity = ours.gather(-1, passages[:, 1:, None]).double().mean().neg().exp()
    divergence = torch.cat(
        [(p.exp() * (p - q)).sum(dim=-1) for p, q in zip(plain, ours, strict=True)]
    ).mean()
    agreement = (ours.argmax(dim=-1) == plain.argmax(dim=-1)).double().mean()
    return f"{perplexity:.3f} | {divergence.clamp(min=0):.6f} | {agreement:.1%}"


def experts_bytes(model: Any) -> int:
    layers = packed.experts_in(model).values()
    return sum(tensor.nbytes for layer in layers for tensor in layer.state_dict().values())


def quantize_and_count(model: Any, format: str, group_size: int | None) -> float:
    """Returns the share of the experts' weights that keep their value."""
    kept = total = 0
    for layer in packed.experts_in(model).values():
        for weights in (plain_weights(layer, name).detach() for name in projection_names(layer)):
            quantized = quantize(weights, format, group_size=group_size)
            kept += int((quantized.dequantize() == weights).sum())
            total += weights.numel()
    quantize_experts(model, format, group_size=group_size)
    return kept / total


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain-text book")
    parser.add_argument("--model", default=MODEL, help="Hub name or folder")
    parser.add_argument("--formats", nargs="+", choices=CHOICES, default=list(CHOICES))
    parser.add_argument(
        "--beside",
        nargs="+",
        choices=IMPLEMENTATIONS,
        default=[],
        help="also run the plain experts on these of transformers' implementations",
    )
    parser.add_argument("--passages", type=int, default=4, help="spread evenly over the text")
    parser.add_argument("--length", type=int, default=1024, help="tokens in each passage")
    parser.add_argument("--dtype", type=dtype_named, choices=FLOATS, default="float32")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(argv)
    count, length = options.passages, options.length
    if count < 1 or length < 2:
        parser.error(f"needs at least 1 passage of 2 tokens, got {count} of {length}")

    try:
        passages = read_passages(options.text, options.model, count, length)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    def measure(label: str) -> tuple[Tensor, int, float]:
        implementation = label if label in IMPLEMENTATIONS else "gemm_dispatch"
        model: Any = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=options.dtype, experts_implementation=implementation
        )
        model.to(options.device)
        exact = quantize_and_count(model, *CHOICES[label]) if label in CHOICES else 1
        return log_probabilities(model, passages), experts_bytes(model), exact

    print(f"{options.model}, {count} x {length} tokens, {options.dtype}, {options.device}\n")
    print(
        "| Experts | Size, MB | Perplexity | KL from plain, nats | Same likeliest token | Exact |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    plain = measure("plain")
    for label in ("plain", *options.beside, *options.formats):
        ours, size, exact = plain if label == "plain" else measure(label)
        found = figures(ours, plain[0], passages)
        print(f"| {label} | {size / 1e6:.0f} | {found} | {exact:.4%} |", flush=True)


if __name__ == "__main__":
    main()
