"""The process groups that `expert_parallel_moe` is tested in, and the check of a layer there."""

import contextlib

import pytest
import torch

from harness import poisoned_allocations

EXCHANGES = "exact", "fixed"
TOKENS, EXPERTS = (9, 20, 1, 6), (4, 3, 3, 3)
GROUPS = {
    "2 ranks": ("cpu", 2, "gloo"),
    "4 ranks": ("cpu", 4, "gloo"),
    "nccl": ("cuda", 1, "nccl"),
    "2 ranks on one card": ("cuda", 2, "gloo"),
}


def on(*names):
    """Gives a test `run(function, *args)`, which calls `function(device, *args)` on each rank."""
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    groups = [pytest.param(name, marks=marks[GROUPS[name][0]]) for name in names]
    return pytest.mark.parametrize("run", groups, indirect=True)


everywhere, on_cpus = on(*GROUPS), on("2 ranks", "4 ranks")


def check(shards):
    for exchange in EXCHANGES:
        with poisoned_allocations() if shards.whole.hidden.is_cpu else contextlib.nullcontext():
            result = shards(exchange)
        assert torch.equal(result, shards(exchange))
        shards.check(result)
        if result.is_cpu:  # a GPU's kernels for two batches may round differently
            shards.check_against_one_process(result)
