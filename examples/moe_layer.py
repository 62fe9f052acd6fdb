"""A mixture-of-experts layer on `group_gemm`: checks its result, then times its GEMMs beside torch.

On a GPU it is a layer of Qwen3-30B-A3B with random weights; on a CPU, a small one.
"""

import argparse
from functools import partial

import torch
from torch.nn.functional import linear, silu

from gemm_dispatch import explain, group_gemm
from gemm_dispatch.tune.timer import measure


def moe_layer(hidden, w13, w2, topk_weights, topk_ids):
    """`hidden[T, H]` through its experts' `w13[E, 2I, H]` and `w2[E, H, I]`, with no sync."""
    tokens, top_k = topk_ids.shape
    order, counts = sort_by_expert(topk_ids, experts=len(w13))

    gate, up = group_gemm(hidden[order // top_k], w13, counts).chunk(2, dim=-1)
    by_expert = group_gemm(silu(gate) * up, w2, counts)

    by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert)
    weighted = by_token.view(tokens, top_k, -1) * topk_weights[..., None]
    return weighted.sum(dim=1).to(hidden.dtype)


def route(logits, top_k):
    scores, topk_ids = logits.topk(top_k)
    return scores.softmax(dim=-1), topk_ids


def sort_by_expert(topk_ids, experts):
    """The (token, choice) pairs in their experts' order, and how many each expert has."""
    ids = topk_ids.flatten()
    counts = ids.new_zeros(experts).scatter_add_(0, ids, torch.ones_like(ids))  # bincount syncs
    return ids.argsort(stable=True), counts


def reference_layer(hidden, w13, w2, topk_weights, topk_ids):
    """The same layer in fp32, one expert at a time."""
    result = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        token, choice = torch.where(topk_ids == expert)
        gate, up = linear(hidden[token].float(), w13[expert].float()).chunk(2, dim=-1)
        output = linear(silu(gate) * up, w2[expert].float())
        result[token] += topk_weights[token, choice, None] * output
    return result


def expert_loop(x, weights, sizes):
    return torch.cat(
        [linear(rows, weights[e]) for e, rows in enumerate(x.split(sizes)) if sizes[e]]
    )


def race_torch(name, x, weights, counts):
    """Prints the kernel that one GEMM gets, and its time beside the best that torch has."""
    is_hopper = x.is_cuda and torch.cuda.get_device_capability()[0] == 9
    if is_hopper and hasattr(torch, "_grouped_mm"):
        offsets = counts.cumsum(0, dtype=torch.int32)
        rival, call = "torch._grouped_mm", partial(torch._grouped_mm, x, weights.mT, offsets)
    else:
        rival, call = "a loop of F.linear", partial(expert_loop, x, weights, counts.tolist())

    choice = explain(group_gemm, x, weights, counts)
    contestants = {"ours": [partial(group_gemm, x, weights, counts)], rival: [call]}
    # The torch backend reads the counts on the host, so no CUDA graph can hold it.
    us = measure(contestants, x.device, eager=contestants if choice.backend == "torch" else ())
    print(
        f"  {name:<4}{choice.kernel} ({choice.source}): {us['ours']:.1f} us; "
        f"{rival}: {us[rival]:.1f} us; speed-up {us[rival] / us['ours']:.2f}x"
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 512], help="batches to run")
    batches = parser.parse_args(argv).tokens
    if min(batches) < 1:
        parser.error(f"--tokens must be at least 1, got {min(batches)}")

    on_gpu = torch.cuda.is_available()
    experts, top_k, width, intermediate = (128, 8, 2048, 768) if on_gpu else (16, 2, 256, 128)
    dtype = (
        torch.float16 if on_gpu and torch.cuda.get_device_capability() < (8, 0) else torch.bfloat16
    )
    device = "cuda" if on_gpu else "cpu"
    print(
        f"{experts} experts, top {top_k}, hidden {width}, intermediate {intermediate}, "
        f"{dtype}, on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}"
    )

    torch.manual_seed(0)
    randn = partial(torch.randn, dtype=dtype, device=device)
    w13 = randn(experts, 2 * intermediate, width).mul_(width**-0.5)
    w2 = randn(experts, width, intermediate).mul_(intermediate**-0.5)
    for tokens in batches:
        topk_weights, topk_ids = route(torch.randn(tokens, experts, device=device), top_k)
        inputs = randn(tokens, width), w13, w2, topk_weights, topk_ids
        result, expected = moe_layer(*inputs).float(), reference_layer(*inputs)
        torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)
        print(f"\n{tokens} tokens: matches fp32 within {(result - expected).abs().max():.4f}")

        _, counts = sort_by_expert(topk_ids, experts)
        race_torch("w13", randn(tokens * top_k, width), w13, counts)
        race_torch("w2", randn(tokens * top_k, intermediate), w2, counts)


if __name__ == "__main__":
    main()
