"""The projection in docs/parallelism.md follows from the assumptions that it states."""

import math
from pathlib import Path

import pytest
import torch

from gemm_dispatch.parallel.packets import Packing

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 256, 8, 7168, 2048
NODE, IN_NODE, BEYOND_NODE, MEMORY, FLOPS = 8, 450e9, 50e9, 3.35e12, 989e12
PREFILL, DECODE = 4096, 16
PACKET = Packing(torch.empty(0, HIDDEN, dtype=torch.bfloat16), TOP_K).empty(1).nbytes


def table_row(gpus):
    trip, own = PACKET + 2 * HIDDEN, EXPERTS // gpus
    chance = 1 - math.comb(EXPERTS - own, TOP_K) / math.comb(EXPERTS, TOP_K)
    slot_seconds = trip * max((NODE - 1) / IN_NODE, (gpus - NODE) / BEYOND_NODE)

    def experts_seconds(tokens):
        weights = 3 * HIDDEN * INTERMEDIATE
        return max(2 * weights * tokens * TOP_K / FLOPS, 2 * weights * own / MEMORY)

    cells = (
        f"{gpus}",
        *(f"{share * (gpus - 1) * trip / 1e3:.0f}" for share in (chance, 1)),
        *(f"{s * 1e3:.1f}" for s in (PREFILL * chance * slot_seconds, experts_seconds(PREFILL))),
        *(f"{s * 1e6:.0f}" for s in (DECODE * slot_seconds, experts_seconds(DECODE))),
    )
    return f"| {' | '.join(cells)} |"


@pytest.mark.parametrize("gpus", [8, 16, 32, 64])
def test_the_projection(gpus):
    page = (Path(__file__).parents[2] / "docs" / "parallelism.md").read_text(encoding="utf-8")
    assert f"| {PACKET:,} |" in page and table_row(gpus) in page
