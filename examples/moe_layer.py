"""A mixture-of-experts layer: checks `fused_moe`, then times its GEMMs on their own beside torch.

On a GPU it is a layer of Qwen3-30B-A3B with random weights; on a CPU, a small one.
"""

import argparse
from functools import partial

import torch
from torch.nn.functional import linear, silu

from gemm_dispatch import explain, fused_moe, group_gemm, route
from gemm_dispatch.tune.timer import measure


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


def time_calls(contestants, choice, device):
    # The torch backend reads the routing on the host, so no CUDA graph can hold it.
    return measure(contestants, device, eager=contestants if choice.backend == "torch" else ())


def time_layer(hidden, *others):
    choice = explain(fused_moe, hidden, *others)
    us = time_calls({"ours": [partial(fused_moe, hidden, *others)]}, choice, hidden.device)
    print(f"  all {choice.kernel} ({choice.source}): {us['ours']:.1f} us")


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
    us = time_calls(contestants, choice, x.device)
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
        result, expected = fused_moe(*inputs).float(), reference_layer(*inputs)
        torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)
        print(f"\n{tokens} tokens: matches fp32 within {(result - expected).abs().max():.4f}")
        time_layer(*inputs)

        counts = topk_ids.flatten().bincount(minlength=experts)
        race_torch("w13", randn(tokens * top_k, width), w13, counts)
        race_torch("w2", randn(tokens * top_k, intermediate), w2, counts)


if __name__ == "__main__":
    main()
