"""A layer whose experts are shared out over the ranks, checked against one process's result.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL if each rank has a GPU of its own, and gloo on a shared GPU or on the CPU.
"""

import os
from functools import partial

import torch
import torch.distributed as dist

from gemm_dispatch import fused_moe, route
from gemm_dispatch.parallel import expert_parallel_moe

EXPERTS, TOP_K, WIDTH, INTERMEDIATE = 15, 4, 256, 128
MAX_DECODE_TOKENS = 8


def join_the_group():
    """Returns this rank's device."""
    cards = torch.cuda.device_count()
    if cards:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % cards)
    dist.init_process_group("nccl" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return "cuda" if cards else "cpu"


def main():
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start it with: torchrun --standalone --nproc-per-node 2 {__file__}")
    device = join_the_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    randn = partial(torch.randn, dtype=torch.float16, device=device)

    # Only the check needs every expert. A real rank loads just its own.
    torch.manual_seed(0)
    w13 = randn(EXPERTS, 2 * INTERMEDIATE, WIDTH).mul_(WIDTH**-0.5)
    w2 = randn(EXPERTS, WIDTH, INTERMEDIATE).mul_(INTERMEDIATE**-0.5)
    own = slice(EXPERTS * rank // ranks, EXPERTS * (rank + 1) // ranks)

    torch.manual_seed(1 + rank)
    for step, tokens, max_tokens in (
        ("prefill", 100 + 20 * rank, None),
        ("decode", 1 + rank % MAX_DECODE_TOKENS, MAX_DECODE_TOKENS),
    ):
        hidden = randn(tokens, WIDTH)
        routing = route(torch.randn(tokens, EXPERTS, device=device), TOP_K)
        result = expert_parallel_moe(hidden, w13[own], w2[own], *routing, max_tokens=max_tokens)
        expected = fused_moe(hidden, w13, w2, *routing)
        torch.testing.assert_close(result, expected, rtol=0.005, atol=0.005)
        print(
            f"rank {rank} of {ranks} ({dist.get_backend()}, {device}), experts {own.start} to "
            f"{own.stop - 1}: {step} of {tokens} tokens matches one process within "
            f"{(result - expected).abs().max():.4f}\n",
            end="",  # one write, so that the ranks' lines do not mix
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
