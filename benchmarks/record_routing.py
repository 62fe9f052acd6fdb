"""Records how many rows a real model sends to each expert, for `benchmarks.real_routing`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
BATCHES = (1, 4, 16, 64, 256, 1024, 2048)
PASSAGES = 2
LAYER_STEP = 3
MAX_DECODE_BATCH = 64


def read_passages(path: Path, model: str, count: int, length: int) -> Tensor:
    text = " ".join(path.read_text(encoding="utf-8").split())
    book = torch.tensor(AutoTokenizer.from_pretrained(model)(text).input_ids)
    if len(book) < (count + 1) * length:
        raise ValueError(f"the text needs {(count + 1) * length} tokens, and has {len(book)}")
    return book.unfold(0, length, len(book) // (count + 1))[1 : count + 1]  # past the preface


def chosen_experts(model: Any, passages: Tensor) -> Tensor:
    """`[samples, tokens, top_k]`, with a sample for each passage and each recorded layer."""
    chosen: list[Tensor] = []
    for layer in model.layers[::LAYER_STEP]:
        experts = layer.block_sparse_moe.experts
        experts.register_forward_pre_hook(lambda module, inputs: chosen.append(inputs[1]))
    with torch.inference_mode():
        for passage in passages:
            model(passage[None], use_cache=False)
    return torch.stack(chosen)


def batch_counts(ids: Tensor, tokens: int, experts: int) -> list[int]:
    """A small batch has scattered tokens, as decoding does; a large one has consecutive ones."""
    batch = ids[torch.randperm(len(ids))[:tokens]] if tokens <= MAX_DECODE_BATCH else ids[-tokens:]
    return batch.flatten().bincount(minlength=experts).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain-text book")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--credit", required=True, help="the text's author, title and source")
    options = parser.parse_args()

    try:
        passages = read_passages(options.text, MODEL, PASSAGES, max(BATCHES))
    except (OSError, ValueError) as error:
        parser.error(str(error))

    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, experts_implementation="eager")
    samples, config = chosen_experts(model, passages), model.config
    torch.manual_seed(0)
    record = {
        "model": MODEL,
        "text": options.credit,
        "hidden": config.hidden_size,
        "intermediate": config.intermediate_size,
        "experts": config.num_local_experts,
        "top_k": config.num_experts_per_tok,
        "counts": {
            tokens: [batch_counts(ids, tokens, config.num_local_experts) for ids in samples]
            for tokens in BATCHES
        },
    }
    lines = json.dumps(record, separators=(",", ":")).replace("],", "],\n").replace(',"', ',\n"')
    options.output.write_text(lines + "\n")


if __name__ == "__main__":
    main()
